"""Bootstraps of fits and of any statistic, and their intervals.

`refits` bootstraps a `Fit`. `resamples` bootstraps any function of the data, which `user_statistic`
traces. Both return the `Bootstrap` of `replicates`, whose BCa intervals come from `bca`.
"""
