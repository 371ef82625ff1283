"""What the machine has, and how much of it this process may use.

`cpu` and `memory` take the tightest of the system's limits, the `cgroups` and a scheduler's
`allocations`. `devices` describes JAX's devices, with the table in `vendors`, and is the only
module here that imports JAX. `blas` limits BLAS threads, and `host_arrays` and `views` share
memory between NumPy and XLA.
"""
