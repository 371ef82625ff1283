"""Settings: their declarations, where their values come from, and how they reach JAX.

`declarations` defines each setting, with a parser from `values`. A call in `api` opens a
`transaction`, in which `applying` takes each winning choice from `sources/`, puts it into effect
and reads it back. Settings that need more than a JAX option have hooks in `startup/`, `cluster/`,
`caching/`, `flags` and `logs`. `record` remembers what was done, and the rest of jaxrig reads
settings through `state`.

`declarations`, `values`, `state` and `sources/precedence` import no JAX, so that `jaxrig.env` and
`jaxrig doctor` work without it.
"""
