"""The implementation of `jaxrig.compat.curve_fit`.

`arguments` reads the arguments by SciPy's rules, `robust_losses` turns a robust loss into least
squares, and `curve_fit` runs the fit and reports it as SciPy does.
"""
