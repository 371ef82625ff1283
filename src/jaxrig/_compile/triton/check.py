"""Compares a new Triton kernel with XLA on a job's first items, before the kernel is used.

The two round differently, and a function may magnify that. So the tolerance includes the function's
sensitivity, measured by running XLA again on slightly perturbed inputs.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrig._compile import backends, executables, lowering
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr import digest
from jaxrig._support.type_aliases import Array
from jaxrig._triton import first_use
from jaxrig._triton.gpus import describe_error

SAMPLE_SIZE = 64
_PASSED = "passed"

# A result may differ by `_MARGIN` times what a few rounding errors in the inputs do to XLA's own.
_PERTURBATION_ULPS = 16  # a single unit in the last place is often rounded away
_MARGIN = 1000
_MAX_DIFFERING_SHARE = 1 / 16


class Sample(NamedTuple):
    """The inputs on which a kernel is checked."""

    items: list[Array]
    args: list[Array]
    max_bytes: float
    """The working memory that the check may use."""


@executables.cached
def _verdicts(program: Program, target: CompileTarget) -> list[str | None]:
    """Return the cached list that holds a kernel's verdict, which is empty until it is checked."""
    return []


def find_fault(program: Program, target: CompileTarget, sample: Callable[[], Sample]) -> str | None:
    """Return a phrase for what is wrong with a program's kernel, or `None` if it passes.

    A pass is stored on disk, so the kernel is not checked again.
    """
    if not (verdicts := _verdicts(program, target)):
        assert target.gpu is not None
        source = digest.join([backends.of(program, "triton").source, repr(target)])
        key = {"kernel": "generated", "program": source, "jax": jax.__version__}
        try:
            with first_use.record(first_use.open_store(), target.gpu, [], **key) as record:
                has_passed = record.read() == _PASSED
                verdicts.append(
                    None if has_passed else _compare_with_xla(program, target, sample())
                )
                if verdicts[0] is None and not has_passed:
                    record.write(_PASSED)
        except Exception as error:
            if not first_use.is_out_of_memory(error):
                raise
            return f"there is no room to check it ({describe_error(error)})"
    return verdicts[0]


def _compare_with_xla(program: Program, target: CompileTarget, sample: Sample) -> str | None:
    """Run the kernel and XLA on the sample, and describe any failure or disagreement."""
    found = first_use.attempt(functools.partial(_evaluate, program, target, sample, None))
    if isinstance(found, str):
        return f"it fails with {found}"
    in_xla = functools.partial(_evaluate, program, target._replace(lowering="vmap", gpu=None))

    def agrees(host: Device) -> bool:
        expected = in_xla(sample, host)
        if _agree(found, expected, expected):
            return True
        items, args = (list(map(_perturb, xs)) for xs in (sample.items, sample.args))
        return _agree(found, expected, in_xla(sample._replace(items=items, args=args), host))

    # XLA on the GPU (`None`) is tried first. If it disagrees, XLA on the host decides, since a
    # GPU's matrix routines overflow sooner than LAPACK does, and keep only ten bits of a float32.
    *earlier, last = None, *hardware.host_devices()[:1]
    with contextlib.suppress(Exception):
        if any(map(agrees, earlier)):
            return None
    if isinstance(outcome := first_use.attempt(functools.partial(agrees, last)), str):
        return f"XLA, against which it is checked, fails with {outcome}"
    return None if outcome else "its results for the first items differ from XLA's"


def _evaluate(program: Program, target: CompileTarget, sample: Sample, host: Device) -> list[Array]:
    """Compute the sample's results in batches that fit its memory, on `host` if that is given."""
    jitted = _jitted(program, target._replace(platform="cpu") if host else target)
    items, args = jax.device_put((sample.items, sample.args), host)
    count, need = len(items[0]), executables.build(jitted, (items, args), {}).working_bytes
    size = count if need <= sample.max_bytes else int(count * sample.max_bytes / need)
    if not size:
        raise MemoryError("one item needs more than max_memory")
    batches = ([x[start : start + size] for x in items] for start in range(0, count, size))
    parts = [jax.device_get(jitted(batch, args)) for batch in batches]
    return list(map(np.concatenate, zip(*parts, strict=True)))


@executables.cached
def _jitted(program: Program, target: CompileTarget) -> Callable[..., list[Array]]:
    on_batch = lowering.lower(program, target)
    return jax.jit(lambda items, args: on_batch(items, program.body_consts(args)))


def _perturb(x: Array) -> Array:
    """Change floats by a few rounding errors, which a chaotic function will magnify."""
    is_float = jax.dtypes.issubdtype(x.dtype, np.floating)
    return x * (1 - _PERTURBATION_ULPS * np.finfo(x.dtype).eps) if is_float else x


def _agree(found: Sequence[Array], expected: Sequence[Array], perturbed: Sequence[Array]) -> bool:
    """Return whether all items agree, but for a few whose results the perturbation changes too.

    Rounding can take such an item across a threshold, as from a large error bar to a NaN.
    """
    differs = np.any(list(map(_differing_items, found, expected, perturbed)), axis=0)
    is_sensitive = np.any(list(map(_differing_items, perturbed, expected, expected)), axis=0)
    return not np.any(differs & ~is_sensitive) and bool(np.mean(differs) <= _MAX_DIFFERING_SHARE)


def _differing_items(found: Array, expected: Array, perturbed: Array) -> Array:
    """Flag the items for which one result differs by more than the perturbation explains."""
    is_close = found == expected
    if found.dtype.kind != "f":
        is_close |= (perturbed != expected).any(axis=0)
    else:
        with np.errstate(all="ignore"):
            sizes = np.where(np.isfinite(expected), abs(expected), 0)
            typical = np.median(sizes) if sizes.size else 0  # for a result that is near zero
            tolerance = np.sqrt(np.finfo(found.dtype).eps) * (sizes + typical)
            sensitivity = np.nan_to_num(abs(perturbed - expected), nan=0)
            is_chaotic = (sensitivity > tolerance).any(
                axis=0
            )  # such a result has no digit to compare
            tolerance = np.where(is_chaotic, np.inf, tolerance + _MARGIN * sensitivity)
            is_close |= (
                np.isfinite(found) & np.isfinite(expected) & (abs(found - expected) <= tolerance)
            )
        is_close |= np.isnan(found) & np.isnan(expected)
    return ~is_close.all(axis=tuple(range(1, found.ndim)))
