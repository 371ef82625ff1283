"""The back end of `lowering="lanes"`: a kernel program as machine code, through LLVM.

`backend` is the entry point. `layout` chooses the axis to vectorise, `liveness` finds the buffers
that can be reused, `printer/` writes LLVM IR, and `machine` compiles and loads it.

A kernel is called from Python by `launch`, on selected rows of its arrays by `rows`, from an XLA
program by `ffi` and its `handler`, and from another kernel by `links`. `columns` transposes its
constant tables for vector loads.
"""
