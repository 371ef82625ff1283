"""Helpers that several packages share. They import nothing from the rest of jaxrig.

`jax_internals` holds every use of JAX's private names, and `versions` every workaround for a JAX
version. `fork`, `interrupts` and `tracebacks` wrap the public calls. `import jaxrig` loads `fork`
and `jax_internals`, so those two and this file must import neither JAX nor anything slow.
"""
