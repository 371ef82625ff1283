"""Settings: their declarations, where their values come from, and how they reach JAX.

`declarations`, `values`, `sources` and `state` import no JAX, so that `jaxrig.env` and
`jaxrig doctor` work without it.
"""
