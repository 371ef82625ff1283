"""Validates the arguments of a fitting call into a `FitSpec`.

`spec` is the entry point. It reads the observations with `data`, and `p0` and the bounds with
`start_and_bounds`. `data_layout` and `parameters` map the user's pytrees to the solver's flat
arrays and back. `set_axes`, `dimensions` and `table` handle many sets, labelled axes and long
tables.
"""
