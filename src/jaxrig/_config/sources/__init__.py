"""Where the values of settings come from.

`precedence` picks the winning source for each setting. It reads other programs' variables through
`jax_variables`, and TOML through `settings_file`. `first_import` imports JAX despite bad variables.
"""
