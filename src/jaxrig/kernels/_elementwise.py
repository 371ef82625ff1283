"""The launch of a kernel that sums a term for each element of a model's prediction."""

from typing import Any

import jax

from jaxrig.kernels import _arrays, _tuning
from jaxrig.kernels._launching import Call

CANDIDATES = {"BLOCK": [1024, 512, 2048], "PROGRAMS": [4096], "num_warps": [4, 8]}


def launch(
    call: Call,
    kernel: Any,
    model: jax.Array,
    *data: jax.Array,
    slopes: bool,
    BLOCK: int,
    PROGRAMS: int,
) -> Any:
    block = min(BLOCK, _tuning.power_of_two(model.size))
    programs, rounds = _arrays.split(model.size, block, PROGRAMS)
    arrays, steps = zip(*(_arrays.with_step(x, model.shape) for x in data), strict=True)
    shapes = [(programs,), model.shape if slopes else (1,)]
    sums, slope = call(
        model,
        *arrays,
        kernel=kernel,
        out_type=[jax.ShapeDtypeStruct(shape, model.dtype) for shape in shapes],
        grid=programs,
        N=model.size,
        BLOCK=block,
        ROUNDS=rounds,
        SLOPES=slopes,
        **{f"STEP{i}": step for i, step in enumerate(steps)},
    )
    return (sums.sum(), slope) if slopes else sums.sum()
