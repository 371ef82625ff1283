"""One item's jaxpr as a *flat program*, which both `"lanes"` and `"triton"` compile.

Each small axis is unrolled into separate variables, and at most one long axis is left. So a
variable is a scalar or a vector, and all that remains is elementwise operations, look-ups,
reductions of a vector, and loops. `unroll` walks the jaxpr, the rule for each primitive adds to a
`graph`, and `program` puts what is needed of that in order.
"""
