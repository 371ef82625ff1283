"""The compiler front end that the `"lanes"` (LLVM) and `"triton"` lowerings share.

It translates the jaxpr of one item into a *kernel program*: an intermediate representation (IR) in
static single assignment form, with only elementwise operations, indexed reads and loops. Its terms:

    item        one call of the mapped function. A back end runs many side by side, in SIMD lanes.
    small axis  an axis of at most `LONGEST_UNROLLED` elements. It is fully unrolled, so each
                position gets its own variable (scalar replacement of aggregates).
    long axis   any other axis. It becomes a loop, so the program's size does not grow with it.
    node        a variable of the IR: a *scalar*, or a *vector* that runs along the long axes.
    buffer      a vector whose elements are in memory. The buffer of an input or of a constant
                array is that array's *table*.
    formula     a vector that is a lazy expression in the indices of the long axes. Its elements are
                computed only in a loop that reduces the formula, or *stores* it in a buffer.
    cell        the node at one position along an array's small axes.
    carry       a loop-carried variable, or phi node.
    scope       the innermost loop on which a node depends.
    stage       the number of loops that must run, one after another, before a node is available.

`unroll` is the entry point. It walks the jaxpr, and for each equation applies one of the `rules`,
which compute on the `arrays` of cells. Those add nodes to a `graph`, which optimises as it goes,
with the help of `simplify` and `bounds`. `nests` builds the loops over long axes, by the weights in
`costs`, and `loops` builds those of `scan` and `while`. Last, `program` removes dead code and
schedules the rest. `functions` has exp, log and their like in the IR, for a back end to inline.
"""
