"""Maximum-likelihood fits, the inference that follows from them, and bootstraps.

`api` holds the public calls. `inputs` validates their arguments into a `FitSpec`, `models` and
`likelihoods` prepare the user's functions, and `problems` turns the spec into a `Batch` of
problems. `solve` and `multistart` run the `solver` on that batch, and `result` wraps its `Estimate`
in a `Fit`.

The methods of a `Fit` are implemented in `inference`, `bootstrap`, `display` and `storage`.
`scipy_compat` offers the same solver as SciPy's `curve_fit`.
"""
