"""Bootstraps of fits and of any statistic, and their intervals."""
