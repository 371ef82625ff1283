"""Runs a job as one JAX computation: a sum, or a map under `jit`, `grad` or `vmap`.

`computation` builds and calls it. `layout` cuts the items into a shard for each device, `loop` runs
over a shard's batches, and `sums` combines the devices' partial sums. `primitive` wraps that loop
as a JAX primitive, whose derivatives are such loops too, and `placement` chooses its devices.
`callers_mesh` replaces the loop where the caller has a mesh of its own.
"""
