"""One item's jaxpr as a *kernel program*, which both `"lanes"` and `"triton"` compile.

Each small axis is unrolled into separate variables, and long axes become loops. So a variable is a
scalar, a buffer, or a formula for the elements of a vector, and all that remains is elementwise
operations, look-ups and loops. `unroll` walks the jaxpr, the rule for each primitive adds to a
`graph`, and `program` puts what is needed of that in order.
"""
