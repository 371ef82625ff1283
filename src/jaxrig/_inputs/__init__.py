"""Reading and validating users' data, for every public call.

`arrays` converts one value, `trees` a nest of containers, and `records` a list of items. `masks`,
`labels` and `units` honour or refuse what that conversion would drop, while `key_order` and
`equinox_modules` preserve what JAX's pytrees would lose. `lazy` reads large arrays by slices,
`edits` detects later writes to them, and `indices` finds subscripts that are out of range.
"""
