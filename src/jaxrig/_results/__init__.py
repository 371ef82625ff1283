"""What `Fit`, `Bootstrap` and `Posterior` share.

`archive` and `pickling` store a result, `reports` prints it, and `histograms` and `corner` plot it.
`settings` records the settings under which it was computed, and restores its precision.
"""
