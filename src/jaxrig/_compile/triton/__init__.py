"""The back end of `lowering="triton"`: a kernel program as one Triton kernel.

`backend` is the entry point. `launch` chooses the kernel program and calls its kernel, whose text
comes from `source`, with the expressions of `operations`. `check` compares a new kernel with XLA
before it is used.
"""
