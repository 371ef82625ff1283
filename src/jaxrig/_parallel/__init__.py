"""Evaluates one function on many items, over the devices: `map` and the calls built like it.

A call passes through these modules in order.

1. `api` validates its `options`, and `inputs` flattens its arguments into a `Job`.
2. `traces` traces the function on one item. `plain_numbers` finds the `args` that must stay static.
3. `planning/` chooses the route, the devices, the lowering and the sizes, and returns a `Plan`.
4. `host/` runs a plan on concrete values, and `traced/` runs one as a single JAX computation.
   `cluster/` coordinates several processes, and `debugging` serves the debugging settings.

`meshes` places arrays on devices. `frozen` takes a snapshot of a function for fits and samplers,
and `overruns` checks such a function for indices that are out of bounds.
"""
