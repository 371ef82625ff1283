"""Finds the operation that made a NaN in a result, and explains it.

The method is backward dynamic slicing, of one element at a time:

1. `api` traces the function, or has `recording` record it as it runs if it cannot be traced.
2. `flattening` reduces the jaxpr to first-order equations, loops and branches, and notes their
   `origins` in the user's code.
3. `replay` evaluates that, and steps back from a bad element of the result, asking `dataflow` which
   bad element of an operand fed it. The steps are the element's *lineage*.
4. `diagnosis` makes a `report` from the lineage, with `hints`, NumPyro's `sites` and
   `stopped_loops`.
"""
