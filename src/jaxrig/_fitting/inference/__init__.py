"""Statistical inference from a finished fit.

- `predictions` gives curves, bands and derived quantities, with errors by the delta method.
- `profiles` and `contours` give profile-likelihood (MINOS) intervals, scans and contours. `levels`
  sets their threshold, and `endpoints` finds where it is crossed, using `constrained_fits`.
- `sandwich` gives Huber-White errors, and `goodness_of_fit` the p-value, AIC and BIC.
- `posteriors` samples the NumPyro model in `posterior_model`, for `Fit.sample`.
"""
