"""Bootstraps of fits and of any statistic, and their intervals.

`refits` bootstraps a `Fit`, and `likelihood_ratio` compares two in that way. `resamples` bootstraps
any function of the data, which `user_statistic` traces. All return the `Bootstrap` of `replicates`,
whose BCa intervals come from `bca`.
"""
