"""`jaxrig bench`: each kernel in XLA, in Triton and under `auto`, beside a plain copy."""

import argparse
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

import jax
import jax.numpy as jnp

import jaxrig
from jaxrig import kernels
from jaxrig._cli import doctor
from jaxrig._hardware import cpu
from jaxrig._support import display
from jaxrig._support.errors import ConfigError, JaxrigError
from jaxrig.kernels._trials import seconds_per_call

FORMAT = 1

_MODES: Final = ("xla", "triton", "auto")


class _Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arrays: tuple[jax.Array, ...]


def main(arguments: argparse.Namespace) -> int:
    if arguments.json:
        _check_writable(arguments.json.expanduser())
    rows = arguments.rows or (10**7 if jax.default_backend() == "gpu" else 10**6)
    _check_memory(rows, arguments.columns)
    report = measure(rows, arguments.columns)
    print(_as_text(report))
    if arguments.json:
        with _writing(arguments.json):
            arguments.json.expanduser().write_text(json.dumps(report, indent=2) + "\n")
    return 0


def _check_writable(path: Path) -> None:
    """Check that the report can be written, before the benchmark spends minutes on it."""
    with _writing(path):
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxrigError(f"{path} cannot be written: {error.strerror}.") from None


def _check_memory(rows: int, columns: int) -> None:
    # The data, a trial's data, and XLA's temporaries.
    needed = 4 * rows * (columns + 2) * jnp.result_type(float).itemsize
    if (memory := jaxrig.devices()[0].memory) and needed > memory:
        raise JaxrigError(
            f"{rows:,} rows of {columns} columns need about {needed / 2**30:.1f} GiB, and the "
            f"device has {memory / 2**30:.1f} GiB. Give fewer --rows."
        )


def measure(rows: int, columns: int) -> dict[str, Any]:
    """Time every kernel in every mode, and return the report."""
    X = jax.random.normal(jax.random.key(0), (rows, columns))
    copy = jax.jit(jnp.negative)  # XLA may skip a true copy
    bandwidth = 2 * X.nbytes / seconds_per_call(lambda: copy(X))
    return {
        "format": FORMAT,
        "versions": doctor.versions(),
        "processor": cpu.model(),
        "device": doctor.describe(jaxrig.devices()[0]),
        "settings": jaxrig.settings().to_dict(),
        "rows": rows,
        "columns": columns,
        "dtype": X.dtype.name,
        "copy_bytes_per_second": bandwidth,
        "kernels": {case.name: _time(case, bandwidth) for case in _cases(X)},
    }


def _cases(X: jax.Array) -> Iterator[_Case]:
    rows, columns = X.shape
    keys = jax.random.split(jax.random.key(1), 3)
    beta = jax.random.normal(keys[0], (columns,)) / columns**0.5
    rate = jax.random.uniform(keys[1], (rows,), minval=1, maxval=5)
    counts = jax.random.poisson(keys[2], rate).astype(X.dtype)
    yield _Case("chi2", jax.value_and_grad(kernels.chi2), (rate, counts, jnp.sqrt(counts + 1)))
    yield _Case("cstat", jax.value_and_grad(kernels.cstat), (rate, counts))
    for family, y in {"bernoulli": counts % 2, "poisson": counts, "gaussian": rate}.items():
        loglike = functools.partial(kernels.glm_loglike, family=family)
        yield _Case(f"glm_loglike {family}", jax.value_and_grad(loglike), (beta, X, y))
    yield _Case("normal_equations", kernels.normal_equations, (X, counts, rate))


def _time(case: _Case, bandwidth: float) -> dict[str, Any]:
    """Time a kernel in each mode. Its bandwidth counts each input and each output once."""
    function, seconds, refusal = jax.jit(case.function), dict.fromkeys(_MODES), None
    for mode in _MODES:
        try:
            with jaxrig.override(kernels=mode):
                seconds[mode] = seconds_per_call(lambda: function(*case.arrays))
        except ConfigError as error:
            if mode != "triton":
                raise
            refusal = str(error)
    with jaxrig.override(kernels="xla"):
        arrays = [*case.arrays, *jax.tree.leaves(function.eval_shape(*case.arrays))]
    size = sum(x.size * x.dtype.itemsize for x in arrays)
    return {
        "bytes": size,
        "seconds": seconds,
        "speed_up": {mode: s and seconds["xla"] / s for mode, s in seconds.items()},
        "share_of_copy": {mode: s and size / s / bandwidth for mode, s in seconds.items()},
        "why_not_triton": refusal,
    }


def _as_text(report: dict[str, Any]) -> str:
    def cell(entry: dict[str, Any], mode: str) -> str:
        if (seconds := entry["seconds"][mode]) is None:
            return "not run"
        speed_up, share = entry["speed_up"][mode], entry["share_of_copy"][mode]
        return f"{seconds * 1e3:8.3f} ms {speed_up:5.2f}x {share:4.0%}"

    entries = report["kernels"]
    table = [(name, *(cell(entry, mode) for mode in _MODES)) for name, entry in entries.items()]
    refusals = [entry["why_not_triton"] for entry in entries.values() if entry["why_not_triton"]]
    lines = [
        f"{report['rows']:,} rows of {report['columns']} columns in {report['dtype']}, on "
        f"{report['device']['kind']}.",
        f"A copy moves {report['copy_bytes_per_second'] / 1e9:.1f} GB/s, read and written.",
        "Each cell has the time, the speed against XLA's, and the share of the copy's bandwidth.\n",
        display.as_text([("kernel", *_MODES), *table]),
        *(f"\n{refusal}" for refusal in refusals[:1]),
    ]
    return "\n".join(lines)
