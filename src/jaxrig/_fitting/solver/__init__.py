"""The Levenberg-Marquardt solver that every fit uses.

Each function here works on the `state` of a search, and `Problem.solve` is the loop that calls
them. `levenberg_marquardt` takes a step on one of the two `quadratics`, which `hessians` supplies
for Newton's method. `restarts` checks an end that derivatives cannot confirm, with the `probes` of
the deviance. `solution` turns the end into a `status`, best values and their covariance.
"""
