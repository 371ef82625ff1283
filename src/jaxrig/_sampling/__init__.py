"""Markov chain Monte Carlo for NumPyro models.

`api` has `sample` and `sample_many`. They check the `arguments`, take a snapshot of the model
(`models`), and warn of `usage_errors`. `run` then asks a `stepper` for segments of steps, and keeps
the draws. The stepper is jaxrig's NUTS in `nuts/`, or else `numpyro_kernel`, and both start from
the user's `initial_values`.

The result is a `posterior`, whose statistics and predictions come from `analysis/`. It holds a
`stored_model` for those predictions, and a `continuation` with which to extend the chains.
"""
