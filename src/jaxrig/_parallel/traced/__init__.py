"""Running a job as one JAX computation: under `jit`, `grad` or `vmap`, and for sums."""
