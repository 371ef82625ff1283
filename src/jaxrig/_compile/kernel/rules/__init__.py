"""The rules that translate each JAX primitive into the IR.

`elementwise`, `movement`, `indexing`, `reductions` and `control` each cover one kind of primitive.
`linalg`, `large_linalg` and `qr` cover linear algebra, `keys` covers random numbers, and `calls`
lets one native kernel call another. `unroll._Unroller._apply` chooses among them.

To add a primitive, take the first of these that fits:

1. If its lowering rule in JAX is `mlir.lower_fun` of a Python function, do nothing. That function
   is traced, and unrolled in the primitive's place.
2. If it is elementwise, add an entry to `elementwise.RULES`. The entry gets a `Node` for each
   operand, and the primitive's parameters as keywords. Nodes have arithmetic, bitwise and ordering
   operators, but no `**`, and `>>` is logical. Write `equals` for `==`, and `select` for `if`.
   `then` applies any of the `NAMES` in both `llvm/printer/operations` and `triton/operations`:

       "softplus": lambda x: x.maximum(0) + (-abs(x)).then("exp").then("log1p"),

3. Otherwise write `rule(nests, eqn, *operands)`, which takes an `Unrolled` array for each operand
   and returns a list of them, and add it to the `RULES` of the module for its kind. The rules in
   `indexing` take a `LoopBuilder` in place of `nests`. `arrays.tabulate` builds an array from a
   function of its index, and `arrays.map_cells` from the cells of other arrays.

A rule raises `Unsupported` for a case that it cannot express, and `lowering="auto"` then falls back
to XLA. Test a new rule in `tests/compile/kernel/test_rules.py`.
"""
