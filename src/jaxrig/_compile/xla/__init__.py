"""The back end of `lowering="vmap"`: `jax.vmap` of the program, compiled by XLA.

`backend` is the entry point. Before it batches a jaxpr, `cpu_rewrites` avoids slow paths of XLA's
CPU compiler, and `guards` makes the loops safe to batch.
"""
