"""The public calls `map`, `replicate`, `imap`, `map_sum`, `shard` and `explain`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import host_arrays
from jaxrig._inputs import arrays, edits, equinox_modules, key_order
from jaxrig._nans import api as nans
from jaxrig._nans import hints
from jaxrig._parallel import debugging, inputs, options, traces
from jaxrig._parallel.cluster import agreement
from jaxrig._parallel.host import direct, stream
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import (
    BackendName,
    BatchSize,
    Devices,
    Folder,
    Lowering,
    Options,
    Reduce,
    Size,
)
from jaxrig._parallel.planning import dispatch, sizes
from jaxrig._parallel.planning.plan import Plan
from jaxrig._parallel.traced import computation
from jaxrig._parallel.traced.layout import Layout, Sharded, cluster_layout
from jaxrig._support import fork, jax_internals, tracebacks
from jaxrig._support.errors import NanError, warn
from jaxrig._support.type_aliases import PyTree


def map(
    fn: Callable[..., PyTree],
    xs: PyTree,
    *,
    args: Sequence[PyTree] = (),
    backend: BackendName = "auto",
    lowering: Lowering = "auto",
    batch_size: BatchSize = "auto",
    devices: Devices = None,
    max_memory: Size = None,
    progress: bool | str | None = None,
    checkpoint: Folder = None,
) -> PyTree:
    """Evaluate `fn(x, *args)` for each item `x` of `xs`, in parallel.

    The result is that of `jnp.stack([fn(x, *args) for x in xs])`. It works under `jit`, `grad` and
    `vmap`, and inside another `map`. On a GPU, arrays that are on the device stay there, and loops
    that would be slow there go to the CPU unless you name a platform or devices.

    Args:
        fn: a function written with `jax.numpy`. It sees its globals and attributes as they are now.
        xs: an array, or a dict or tuple of arrays of one length. Items lie along the leading axis.
            A list of dicts or tuples of numbers, an `itertools.product`, a record array and a
            stacked Equinox module have one item in each entry.
        args: further arguments, shared by all items. Their arrays are traced, and so are their
            numbers, unless `fn` needs one as a plain value, such as a length or a flag.
        backend: how the work is spread over the devices: "queue", "shard_map" or "pmap". "auto"
            chooses from the traced function.
        lowering: how a device computes a batch: as `jax.vmap(fn)` for "vmap", as one native
            kernel of a CPU for "lanes", or of a GPU for "triton". "auto" chooses from the
            traced function, and a named one is a requirement.
        batch_size: how many items a device vectorises at once.
        devices: a count, or a list of this process's devices. By default it takes all, unless the
            job is too small to gain. In a cluster, "local" keeps the call to this process.
        max_memory: a bound on working memory, in bytes or as text such as "2GB". By default it is
            half of what is free.
        progress: whether to show a bar, or its label. By default the `progress` setting decides.
        checkpoint: a folder that keeps finished results, so that the same call can resume.

    Returns:
        What `fn` returns, each array with a new leading axis as long as `xs`.

    Raises:
        ValueError: if a named lowering cannot express `fn`. It names the operation and its line.
        MemoryLimitError: before the run, if one item or the results cannot fit.
        CheckpointError: if the folder is not this job's, is in use, or cannot be written.
        NanError: under `debug_nans` or `debug_infs`, for the first item with such a result.

    Examples:
        >>> jaxrig.map(lambda x, a: a * x, jnp.arange(3), args=(10,)).tolist()
        [0, 10, 20]
    """
    with options.cluster_call(devices):
        chosen = options.parse(
            backend, lowering, batch_size, devices, max_memory, progress, checkpoint
        )
        return _run(_read_job(fn, xs, args), chosen)


def replicate(
    fn: Callable[..., PyTree],
    n: int,
    *,
    key: int | jax.Array,
    args: Sequence[PyTree] = (),
    backend: BackendName = "auto",
    lowering: Lowering = "auto",
    batch_size: BatchSize = "auto",
    devices: Devices = None,
    max_memory: Size = None,
    progress: bool | str | None = None,
    checkpoint: Folder = None,
) -> PyTree:
    """Run a random simulation `n` times in parallel, each time with a key of its own.

    Replicate `i` is `fn(jax.random.fold_in(key, i), *args)`, whatever `n`, the devices, the batch
    size or the backend.

    Args:
        fn: a function whose first argument is a JAX random key.
        n: the number of replicates, up to 2**32.
        key: an int seed or a JAX key.
        args: further arguments, shared by all replicates.
        backend: how the work is spread over the devices, as in `map`.
        lowering: how a device computes a batch, as in `map`.
        batch_size: how many items a device vectorises at once.
        devices: a count or a list of devices, or "local" in a cluster.
        max_memory: a bound on working memory, such as "2GB".
        progress: whether to show a bar, or its label.
        checkpoint: a folder that keeps finished results, so that the same call can resume.

    Returns:
        What `fn` returns, each array with a new leading axis of length `n`.

    Raises:
        ValueError: if `fn` draws from NumPy or SciPy, which would give every replicate the same.

    Examples:
        >>> is_inside = lambda key: jnp.sum(jax.random.uniform(key, (2,)) ** 2) < 1
        >>> print(f"pi is about {4 * jaxrig.replicate(is_inside, 100_000, key=0).mean():.1f}")
        pi is about 3.1
    """
    with options.cluster_call(devices):
        chosen = options.parse(
            backend, lowering, batch_size, devices, max_memory, progress, checkpoint
        )
        n = options.as_count("n", n, least=0)
        keyed = (arrays.as_key(key), *inputs.validate(None, args)[1])
        return _run(inputs.make_job(fn, _call_with_key, inputs.Indices(n), keyed), chosen)


def imap(
    fn: Callable[..., PyTree],
    xs: PyTree,
    *,
    chunk_size: int | None = None,
    args: Sequence[PyTree] = (),
    backend: BackendName = "auto",
    lowering: Lowering = "auto",
    batch_size: BatchSize = "auto",
    devices: Devices = None,
    max_memory: Size = None,
    progress: bool | str | None = None,
    checkpoint: Folder = None,
) -> Iterator[tuple[slice, PyTree]]:
    """Evaluate as `map` does, but a slice at a time, for data or results that exceed the memory.

    Each slice is computed when it is asked for. The values in `args` and the settings at this call
    hold for the whole iteration, and a checkpoint is in use until that ends.

    Args:
        fn: a function written with `jax.numpy`.
        xs: the items, along a leading axis. A memory map, or an array of h5py, zarr, dask or
            xarray, is read only as it is needed.
        chunk_size: the length of a slice. By default it has at most 65,536 items, and 64 MiB of
            results.
        args: further arguments, shared by all items.
        backend: how the work is spread over the devices, as in `map`.
        lowering: how a device computes a batch, as in `map`.
        batch_size: how many items a device vectorises at once.
        devices: a count or a list of devices, or "local" in a cluster.
        max_memory: a bound on working memory, such as "2GB".
        progress: whether to show a bar, or its label.
        checkpoint: a folder that keeps finished results, so that the same call can resume.

    Returns:
        An iterator over pairs of a `slice` of `xs` and the results for it, in order.

    Examples:
        >>> for rows, squares in jaxrig.imap(jnp.square, jnp.arange(5), chunk_size=3):
        ...     print(rows.start, rows.stop, squares)
        0 3 [0 1 4]
        3 5 [ 9 16]
    """
    with options.cluster_call(devices):
        chosen = options.parse(
            backend, lowering, batch_size, devices, max_memory, progress, checkpoint
        )
        if chunk_size is not None:
            chunk_size = options.as_count("chunk_size", chunk_size, least=1, otherwise=", or None")
        job = _read_job(fn, xs, args)
        refuse_under_transformations("imap")
        given = job.items
        job = dataclasses.replace(
            job,
            items=[edits.copied_if_small(x) for x in given],
            broadcast_args=[host_arrays.snapshot(x) for x in job.broadcast_args],
        )
        uncopied = (x for x, copy in zip(given, job.items, strict=True) if x is copy)
        upcoming = [edits.UnreadRows(x, "xs") for x in uncopied if _needs_edit_check(x, chosen)]
        with _without_users_mesh():
            opened: contextlib.AbstractContextManager[Callable[[range], PyTree]]
            if dispatch.untraced_plan():
                size, opened = chunk_size or sizes.MAX_SLICE, _eager_loop(job, chosen)
            else:
                task = dispatch.plan(job, chosen._replace(slice_size=chunk_size or "auto"))
                size, opened = task.slice_size, stream.Stream(task).opened()
        check_shared = edits.checker_of_uncopied(fn, *job.broadcast_args)

    @tracebacks.hide_frames
    @state.carry_scope
    def in_call_scope(step: Callable[..., Any], argument: Any) -> Any:
        fork.refuse_if_forked()
        with options.cluster_call(devices), _without_users_mesh():
            return step(argument)

    def slices() -> Iterator[tuple[slice, PyTree]]:
        with contextlib.ExitStack() as stack:
            evaluate = in_call_scope(stack.enter_context, opened)
            for start in range(0, job.length, size):
                span = range(start, min(start + size, job.length))
                check_shared()
                for rows in upcoming:
                    rows.check(span.stop)
                yield slice(span.start, span.stop), in_call_scope(evaluate, span)

    return slices()


def map_sum(
    fn: Callable[..., PyTree],
    xs: PyTree,
    *,
    args: Sequence[PyTree] = (),
    reduce: Reduce = "auto",
    lowering: Lowering = "auto",
    devices: Devices = None,
    batch_size: BatchSize = "auto",
    max_memory: Size = None,
) -> PyTree:
    """Add up `fn(x, *args)` over the items of `xs`, in parallel and in bounded memory.

    It works under `jit`, `grad`, `hessian` and `vmap`, so it suits a log-likelihood over many
    events. Under the `deterministic` setting it gives the same bits on any number of devices.

    Args:
        fn: a function written with `jax.numpy`. Each array in its result is summed.
        xs: an array or a pytree of arrays, with the items along the leading axis; or the result
            of `shard`.
        args: further arguments, shared by all items.
        reduce: how the devices' sums are combined: "all_reduce", "all_gather" (then a local sum),
            or "reduce_scatter" (then a gather). "auto" chooses by their size.
        lowering: how a device computes a batch, as in `map`.
        devices: a count or a list of devices, or "local" in a cluster.
        batch_size: how many items a device vectorises at once.
        max_memory: a bound on working memory, such as "2GB". It holds for derivatives too.

    Returns:
        The sum, shaped like one result of `fn`.

    Examples:
        >>> chi2 = lambda mean: jaxrig.map_sum(lambda y: (y - mean) ** 2, jnp.arange(4.0))
        >>> print(chi2(1.0), jax.grad(chi2)(1.0))
        6.0 -4.0
    """
    with options.cluster_call(devices, is_sum=True):
        chosen = options.parse("auto", lowering, batch_size, devices, max_memory, is_sum=True)
        options.check_choice("reduce", reduce, Reduce)
        is_untraced = dispatch.untraced_plan() is not None
        job = _read_job(fn, xs, args, keep_layout=not is_untraced)
        if is_untraced:
            return key_order.map_leaves(lambda y: y.sum(0), _run(job, chosen))
        if jax_internals.is_transforming():
            return _run(job, chosen._replace(reduce=reduce))
        with debugging.without_jaxs_checks():
            total = _run(job, chosen._replace(reduce=reduce))
    if fault := nans.first_fault(total, debugging.active_tests()):
        # `imap` raises for the first bad item. If it finds none, the sum itself went wrong.
        for _ in imap(fn, xs, args=args, devices=devices, max_memory=max_memory):
            pass
        raise NanError(fault.report(hint=hints.SUM))
    return total


def shard(xs: PyTree, *, per_process: bool = False, devices: Devices = None) -> Sharded:
    """Divide the items of `xs` among the devices once, for many calls of `map_sum`.

    Pass the result to a jitted function, or in the `args` of a `map`, and it stays where it is.

    Args:
        xs: an array, or a pytree of arrays of equal length. In a cluster, each process reads only
            the rows that it will hold.
        per_process: whether each process of a cluster gives its own items, any number of them.
            Together, in the order of the processes, they are the whole.
        devices: a count or a list of devices, or "local" in a cluster. By default it takes all.

    Returns:
        A `Sharded`, to use in the place of `xs`.

    Examples:
        >>> events = jaxrig.shard(jnp.arange(101.0))
        >>> print(len(events), jaxrig.map_sum(lambda x: x, events))
        101 5050.0
    """
    with options.cluster_call(devices), _without_users_mesh():
        chosen = options.parse(devices=devices)
        refuse_under_transformations("shard")
        job = _read_job(call_plainly, xs, ())  # only its items are used
        layout = Layout(job.length, chosen.devices or hardware.default_devices())
        if chosen.spans_cluster:
            kinds = f"{job.item_packing.structure} {job.item_types}"
            layout = cluster_layout(
                "shard",
                job.length,
                layout.devices,
                per_process=per_process,
                xs=kinds if per_process else agreement.digest_arrays(job.items, job.length),
                options=f"per_process={per_process}",
            )
        shards = [layout.place(x, t.dtype) for x, t in job.typed_items]
        return Sharded(
            equinox_modules.hide_in_items(job.item_packing.unpack(shards)),
            layout,
            job.item_packing.order,
        )


def explain(
    fn: Callable[..., PyTree],
    xs: PyTree,
    *,
    args: Sequence[PyTree] = (),
    backend: BackendName = "auto",
    lowering: Lowering = "auto",
    batch_size: BatchSize = "auto",
    devices: Devices = None,
    max_memory: Size = None,
    progress: bool | str | None = None,
    checkpoint: Folder = None,
) -> Plan:
    """Say what `map` would do with these arguments, and why.

    It compiles `fn` but runs nothing, except to check a new Triton kernel on the first items.

    Args:
        fn: a function written with `jax.numpy`.
        xs: the items, along a leading axis.
        args: further arguments, shared by all items.
        backend: how the work is spread over the devices, as in `map`.
        lowering: how a device computes a batch, as in `map`.
        batch_size: how many items a device vectorises at once.
        devices: a count or a list of devices, or "local" in a cluster.
        max_memory: a bound on working memory, such as "2GB".
        progress: whether to show a bar, or its label.
        checkpoint: a folder that keeps finished results, so that the same call can resume.

    Returns:
        The `Plan`, with the route, the devices, the lowering, the sizes and a reason for each.

    Examples:
        >>> plan = jaxrig.explain(jnp.exp, jnp.zeros(8))
        >>> plan.lowering, plan.reasons[-1]
        ('lanes', 'fn is one native kernel, loops included, which is quick to compile.')
    """
    chosen = options.parse(backend, lowering, batch_size, devices, max_memory, progress, checkpoint)
    job = _read_job(fn, xs, args)
    refuse_under_transformations("explain")
    with _without_users_mesh():
        return dispatch.untraced_plan() or dispatch.plan(job, chosen).plan


def map_pytree(
    fn: Callable[..., PyTree], xs: PyTree, args: tuple[Any, ...], **given: Any
) -> PyTree:
    """Run `map` over arrays that jaxrig has already validated. A list counts as a pytree here."""
    with options.cluster_call(given.get("devices")):
        return _run(inputs.make_job(fn, call_plainly, xs, args), options.parse(**given))


def call_plainly(fn: Callable[..., PyTree], x: PyTree, *args: Any) -> PyTree:
    return fn(x, *args)


def _call_with_key(fn: Callable[..., PyTree], i: jax.Array, key: jax.Array, *args: Any) -> PyTree:
    return fn(jax.random.fold_in(key, i), *args)


def _read_job(fn: Callable[..., PyTree], xs: PyTree, args: Any, keep_layout: bool = False) -> Job:
    return inputs.make_job(fn, call_plainly, *inputs.validate(xs, args), keep_layout=keep_layout)


def _needs_edit_check(x: Any, chosen: Options) -> bool:
    """Return whether an edit to `x` during an `imap` must be detected and refused.

    A memory map is read only when its slice is asked for, so it may change, unless a checkpoint has
    digested it beforehand.
    """
    if not isinstance(x, np.ndarray):
        return False
    return not edits.is_in_a_file(x) or (x.flags.writeable and chosen.checkpoint is not None)


def _run(job: Job, chosen: Options) -> PyTree:
    """Plan a job, and evaluate it by the route of that plan."""
    untraced = dispatch.untraced_plan()
    if untraced and untraced.route == "replay":
        return debugging.replay_map(job)
    if chosen.checkpoint is not None:
        refuse_under_transformations("checkpoint")
    if chosen.backend == "queue" and not traces.nested.value:
        refuse_under_transformations("backend='queue'", " Use 'auto' or 'shard_map' here.")
    with _without_users_mesh():
        if untraced:
            opened = _eager_loop(job, chosen)
        elif (task := dispatch.plan(job, chosen)).plan.route == "direct":
            return direct.evaluate(task)
        elif task.plan.route == "traced":
            return computation.evaluate(task)
        else:
            opened = stream.Stream(task).opened()
        with opened as evaluate:
            return evaluate(range(job.length))


def _eager_loop(
    job: Job, chosen: Options
) -> contextlib.AbstractContextManager[Callable[[range], PyTree]]:
    """Open a Python loop over the items, with the interface of `Stream.opened`."""
    if chosen.checkpoint is not None:
        warn("Under eager=True, the checkpoint is neither read nor written.")
    return contextlib.nullcontext(functools.partial(debugging.eager_loop, job))


def refuse_under_transformations(what: str, alternative: str = "") -> None:
    if jax_internals.is_transforming():
        raise ValueError(
            f"{what} cannot run under jit, grad or vmap, or inside another parallel call, because "
            f"it needs concrete values. Move it outside.{alternative}"
        )


def _without_users_mesh() -> contextlib.AbstractContextManager[Any]:
    """Unset the user's mesh, unless this call is part of a program that is traced under it."""
    if jax.sharding.get_abstract_mesh().empty or jax_internals.is_transforming():
        return contextlib.nullcontext()
    return jax.set_mesh(None)
