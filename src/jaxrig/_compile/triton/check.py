"""Tries a new kernel on a job's first items, since Triton's compiler can be wrong too."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxrig._compile import executables, fusing, lowering
from jaxrig._compile.lowering import CompileTarget
from jaxrig._compile.program import Program
from jaxrig._config import cache
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.traversal import Array
from jaxrig._triton.gpus import describe_error

ITEMS = 64

# A result may differ by `_MARGIN` times what a few rounding errors in the inputs do to XLA's own.
_NUDGE = 16  # in units in the last place; a single one is often rounded away
_MARGIN = 1000
_MOST_TIPPED_SHARE = 1 / 16


@executables.cached
def _verdicts(program: Program, target: CompileTarget) -> list[str | None]:
    """Empty until the kernel has been tried."""
    return []


def fault(
    program: Program, target: CompileTarget, inputs: Callable[[], tuple[list[Array], list[Array]]]
) -> str | None:
    """What is wrong with the kernel, as a phrase. One that passes is never tried again.

    `inputs` gives the first items and the broadcast arguments, if they are needed.
    """
    from jaxrig._triton import compiler

    if not (verdicts := _verdicts(program, target)):
        source = fusing.fused(program, "triton").source
        key = ["verdict", source, repr(target), jax.__version__, str(compiler.identity([]))]
        verdicts.append(None if cache.read_entry(key) else _try(program, target, *inputs()))
        if verdicts[0] is None:
            cache.write_entry(key, b"passed")
    return verdicts[0]


def _try(
    program: Program, target: CompileTarget, items: Sequence[Array], args: Sequence[Array]
) -> str | None:
    try:
        found = _evaluator(program, target)(items, args)
    except Exception as error:  # Triton, its assembler and the driver each have their own
        return f"it fails with {describe_error(error)}"
    # The host has the last word, since a GPU's matrix routines overflow sooner than LAPACK does,
    # and keep ten bits of a float32.
    for host in (None, *hardware.host_devices()[:1]):
        in_xla = _evaluator(program, target._replace(lowering="vmap", gpu=None), host)
        expected = in_xla(items, args)
        if _agree(found, expected, expected):
            return None
        if _agree(found, expected, in_xla(*([_nudge(x) for x in xs] for xs in (items, args)))):
            return None
    return "its results for the first items differ from XLA's"


def _evaluator(
    program: Program, target: CompileTarget, host: Device = None
) -> Callable[..., list[Array]]:
    """A function from items and arguments to NumPy results. It runs on `host`, if that is given."""
    on_batch = lowering.lower(program, target._replace(platform="cpu") if host else target)
    jitted = jax.jit(lambda items, args: on_batch(items, program.body_consts(args)))
    return lambda *given: jax.device_get(jitted(*jax.device_put(given, host)))


def _nudge(x: Array) -> Array:
    """A chaotic function magnifies this, as it does a kernel's other rounding."""
    is_float = jax.dtypes.issubdtype(x.dtype, np.floating)
    return x * (1 - _NUDGE * np.finfo(x.dtype).eps) if is_float else x


def _agree(found: Sequence[Array], expected: Sequence[Array], nudged: Sequence[Array]) -> bool:
    """Whether all items agree, but for a few whose results the nudge has moved too.

    Rounding can take such an item across a threshold, as from a large error bar to a NaN.
    """
    differs = np.any(list(map(_differing_items, found, expected, nudged)), axis=0)
    is_unsteady = np.any(list(map(_differing_items, nudged, expected, expected)), axis=0)
    return not np.any(differs & ~is_unsteady) and bool(np.mean(differs) <= _MOST_TIPPED_SHARE)


def _differing_items(found: Array, expected: Array, nudged: Array) -> Array:
    """Whether each item's part of one result differs by more than the nudge explains."""
    is_close = found == expected
    if found.dtype.kind != "f":
        is_close |= (nudged != expected).any(axis=0)
    else:
        with np.errstate(all="ignore"):
            sizes = np.where(np.isfinite(expected), abs(expected), 0)
            typical = np.median(sizes) if sizes.size else 0  # for a result that is near zero
            room = np.sqrt(np.finfo(found.dtype).eps) * (sizes + typical)
            unrest = np.nan_to_num(abs(nudged - expected), nan=0)
            is_chaotic = (unrest > room).any(axis=0)  # such a result has no digit to compare
            room = np.where(is_chaotic, np.inf, room + _MARGIN * unrest)
            is_close |= np.isfinite(found) & np.isfinite(expected) & (abs(found - expected) <= room)
        is_close |= np.isnan(found) & np.isnan(expected)
    return ~is_close.all(axis=tuple(range(1, found.ndim)))
