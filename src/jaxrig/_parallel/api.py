"""`map` and `replicate`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrig import _fork, _jax_internals
from jaxrig._parallel import debugging, inputs, options, planning, running, staging, tracing
from jaxrig._parallel.inputs import Job, PyTree
from jaxrig._parallel.options import BackendName, BatchSize, Devices, Options

# `fold_in` takes 32 bits, so later keys would repeat earlier ones.
_MOST_REPLICATES = 2**32


def map(
    fn: Callable[..., PyTree],
    xs: PyTree,
    *,
    args: Sequence[Any] = (),
    backend: BackendName = "auto",
    batch_size: BatchSize = "auto",
    devices: Devices = None,
    progress: bool | str | None = None,
) -> PyTree:
    """Evaluate `fn(x, *args)` for each item `x` of `xs`, in parallel.

    It works under `jit`, `grad` and `vmap`, and inside another `map`.

    Args:
        fn: a function that JAX can trace. As with `jax.jit` it is traced once per shape, so
            values that change between calls belong in `args`.
        xs: an array, or a pytree of arrays of equal length. Items lie along the leading axis.
        args: further arguments, shared by all items. Their numeric leaves are traced.
        backend: "shard_map", "pmap" or "queue"; "auto" chooses from the traced function.
        batch_size: how many items a device vectorises at once.
        devices: a count, a list of devices, or "local". By default, all that pay.
        progress: whether to show a bar, or its label. By default the `progress` setting decides.

    Returns:
        What `fn` returns, each leaf with a new leading axis as long as `xs`.
    """
    _fork.refuse_if_forked()
    chosen = options.parse(backend, batch_size, devices, progress)
    return _evaluate(inputs.make_job(fn, _call, xs, inputs.as_args(args)), chosen)


def replicate(
    fn: Callable[..., PyTree],
    n: int,
    *,
    key: int | jax.Array,
    args: Sequence[Any] = (),
    backend: BackendName = "auto",
    batch_size: BatchSize = "auto",
    devices: Devices = None,
    progress: bool | str | None = None,
) -> PyTree:
    """Evaluate `fn(jax.random.fold_in(key, i), *args)` for each `i < n`, in parallel.

    Replicate `i` gets the same key whatever `n`, the devices, the batch size or the backend.
    `key` is an int seed or a JAX key. The other options are those of `map`.
    """
    _fork.refuse_if_forked()
    chosen = options.parse(backend, batch_size, devices, progress)
    n = options.as_count("n", n, least=0)
    if n > _MOST_REPLICATES:
        raise ValueError(f"n={n} is more than the 2**32 replicates of one key. Use several keys.")
    shared = (inputs.as_key(key), *inputs.as_args(args))
    indices = np.arange(n, dtype=np.uint32)
    return _evaluate(inputs.make_job(fn, _call_with_key, indices, shared), chosen)


def _call(fn: Callable[..., PyTree], x: PyTree, *args: Any) -> PyTree:
    return fn(x, *args)


def _call_with_key(fn: Callable[..., PyTree], i: jax.Array, key: jax.Array, *args: Any) -> PyTree:
    return fn(jax.random.fold_in(key, i), *args)


def _evaluate(job: Job, chosen: Options) -> PyTree:
    if _jax_internals.option("jax_disable_jit") and job.length:
        return debugging.loop(job)
    if _jax_internals.is_transforming():
        trace = tracing.trace(job)
        return trace.rebuild(staging.stage(trace, job, planning.plan_staged(trace, job, chosen)))
    # A mesh that the user has set is for the user's programs.
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(None) if has_mesh else contextlib.nullcontext():
        trace = tracing.trace(job)
        plan = planning.plan(trace, job, chosen)
        results = running.run(trace, job, plan, chosen.progress)
        debugging.check(job, results)
        return trace.rebuild(jax.device_put(results))
