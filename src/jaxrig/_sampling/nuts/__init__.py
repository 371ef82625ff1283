"""jaxrig's own No-U-Turn Sampler, which is the default.

Compiled code takes the leapfrog steps: `trajectories` is the NUTS transition and the step size
adaptation, `density` is the model as a potential energy, and `prng` gives the random numbers.
`executors` compiles these and runs them for all chains.

Everything else is NumPy on the host, between segments of steps. `start_search` finds the initial
points, and `warmup` is the window adaptation, which estimates each new `metric`. `checkpoint` saves
and restores the segments, with the help of `stored` and `format_1`. `sampler` ties them together.
"""
