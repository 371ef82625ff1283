"""Turns the traced function of one item into the compiled function of a batch.

A `program.Program` is the trace, and a `target.CompileTarget` the device and the settings.
`lowering.lower` joins the two through a back end, and `executables` compiles and caches the result.

`interface` defines a back end and `backends` registers them: `xla/`, `llvm/` and `triton/`. The
last two share the base class in `generated`, and both print the kernel program of `kernel/`.

`routines` and `runners` serve iterative methods, whose steps are compiled one by one and called
from a loop on the host. `blocks` evaluates a jaxpr on a slice of its data.
"""
