"""Launching, interpreting and compiling Triton kernels. No other package imports Triton.

`launches` makes a kernel's launch a JAX primitive, and `gpus` gives the *runner* that carries it
out: through `compiler` on a GPU, or through `interpreter` on the CPU. Both wrap the kernel in
`frame`, which adds batching and timestamps. The kernel comes from `handwritten`, or is loaded by
`generated`. `first_use` stores what checking and tuning it found, and `compile_cache` its code.

`launches`, `gpus`, `first_use` and `compile_cache` do not import Triton as they load, so that cost
is paid only once a kernel may run.

The key of a stored result holds Triton's hash of the kernels' source, comments and line numbers
included. So an edit to `frame` or `handwritten` makes every user's GPU tune or check again.
"""
