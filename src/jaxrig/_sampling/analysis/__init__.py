"""What a `Posterior` computes from its draws.

`mixing` has R-hat and the effective sample sizes, which `diagnostics` turns into summary statistics
and warnings. `tables` names the elements of the sites and prints those statistics. `predictions`
runs the model at each draw, and `arviz_data` converts the results for ArviZ.
"""
