"""The user's model or `nll`: traced if it can be, and otherwise differenced as a black box.

`functions` wraps it with checks, and `freezing` chooses how to trace it, with the help of
`host_check`. `numpy_dispatch` traces code that calls the listed `numpy_functions`. Any other code
becomes a `black_box`, whose derivatives are finite `differences`. `ragged` and `padding` let one
program serve groups of any length, and `callbacks` turns a host callback's error into NaN.
"""
