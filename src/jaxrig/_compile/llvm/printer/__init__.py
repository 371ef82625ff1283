"""Prints a kernel program as the text of an LLVM module.

From the outside in: `items` prints the loop over a batch, `body` the program inside that loop,
`memory` its loads and stores, and `operations` its arithmetic. `ir` is the builder under them all.
"""
