"""The back end of `lowering="lanes"`: a kernel program as machine code, through LLVM.

`layout` chooses which way the vectors run. `items` prints the loop over a batch, `body` the program
inside it, `memory` its loads and stores, and `operations` its arithmetic, all with `ir`. `machine`
compiles that text, and `launch` calls the result, directly or through `ffi`. `links` lets one
kernel call another, and `columns` arranges its data.
"""
