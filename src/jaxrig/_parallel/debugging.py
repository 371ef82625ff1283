"""Runs parallel calls under `eager`, `debug_nans` and `debug_infs`, and inside `find_nan`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import lowering
from jaxrig._compile.target import CompileTarget
from jaxrig._hardware import devices as hardware
from jaxrig._inputs import equinox_modules, key_order
from jaxrig._nans import api as nans
from jaxrig._nans import dataflow, origins
from jaxrig._nans.report import NanReport
from jaxrig._parallel import plain_numbers, traces
from jaxrig._parallel.inputs import Job
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree

_TESTS = {"jax_debug_nans": dataflow.is_nan, "jax_debug_infs": dataflow.is_inf}


def active_tests() -> list[dataflow.Test]:
    """Return the elementwise tests for NaN and infinity that the debugging settings turn on."""
    return [test for option, test in _TESTS.items() if jax_internals.option(option)]


def without_jaxs_checks() -> contextlib.AbstractContextManager[None]:
    """Suspend JAX's own NaN checks, which cannot name an item. `check_results` replaces them."""
    return nans.unchecked() if active_tests() else contextlib.nullcontext()


def eager_loop(job: Job, span: range) -> PyTree:
    """Call the function on one concrete item after another."""
    if not span:
        trace = traces.trace(job)
        return trace.rebuild(
            [jnp.zeros((0, *y.shape), y.dtype) for y in trace.program.result_types]
        )
    args, variants = list(map(jnp.asarray, job.broadcast_args)), plain_numbers.eager_variants(job)

    def call(index: int) -> PyTree:
        # With no trace to say which numbers must be plain, try each choice until one works: an
        # array cannot be a dict's key, and a Python number has no `astype`.
        while len(variants) > 1:
            with contextlib.suppress(AttributeError, TypeError):
                return variants[0].call(_item(job, index), args)
            del variants[0]
        return variants[0].call(_item(job, index), args)

    results = map(call, span)
    return equinox_modules.reveal(key_order.map_leaves(lambda *leaves: jnp.stack(leaves), *results))


def is_replaying() -> bool:
    """Return whether `find_nan` is replaying the caller."""
    return bool(origins.replaying.value)


def replay_map(job: Job) -> PyTree:
    """Evaluate a job as a bare `lax.map`, so that `find_nan` sees only the user's operations."""
    with jax.named_scope(origins.ITEMS_SCOPE):
        on_item = functools.partial(job.call, broadcast_args=job.broadcast_args)
        return equinox_modules.reveal(jax.lax.map(on_item, job.whole_items()))


def check_results(job: Job, span: range, results: Sequence[Array], batch_size: int) -> None:
    """Raise a `NanError` for the first item whose result the debugging settings forbid."""
    if not (tests := active_tests()):
        return
    results = list(map(np.asarray, results))
    rows = [
        int(np.argmax(bad.reshape(len(y), -1).any(axis=1)))
        for test in tests
        for y in results
        if jnp.issubdtype(y.dtype, jnp.inexact) and (bad := test(y)).any()
    ]
    if rows:
        with without_jaxs_checks():
            trace = traces.trace(job)
            result = trace.rebuild([y[min(rows)] for y in results])
        fault = nans.first_fault(equinox_modules.hide_in_results(result), tests)
        assert fault is not None
        raise nans.as_error(
            _explain(job.with_plain(trace.plain), span[min(rows)], fault, batch_size)
        )


def _explain(job: Job, index: int, fault: nans.Fault, batch_size: int) -> NanReport:
    """Replay one item, alone and then in a batch, to find the operation that made its fault."""

    def call(*inputs: Array) -> PyTree:
        return job.call(inputs[: len(job.items)], inputs[len(job.items) :])

    def in_a_batch(*inputs: Array) -> PyTree:
        """Compute the item in a batch of copies, since a batch's width changes the rounding."""
        copies = [jnp.stack([x] * batch_size) for x in inputs[: len(job.items)]]
        trace = traces.trace(job)
        # Untuned, so that the report names the user's own operations.
        target = CompileTarget.of(hardware.default_devices()[0])._replace(is_tuned=False)
        on_batch = lowering.lower(trace.program.unhoisted(), target)
        results = on_batch(copies, [*trace.captured, *inputs[len(job.items) :]])
        return equinox_modules.hide_in_results(trace.rebuild([y[0] for y in results]))

    with without_jaxs_checks():
        item = _item(job, index)
        replay = [*item, *job.broadcast_args], list(_input_names(job, index)), fault
        try:
            report = nans.explain(call, *replay)
            report = report if report.reproduced else nans.explain(in_a_batch, *replay)
        except Exception as error:  # the item is still worth knowing
            report = fault.report(reproduced=False, hint=f"The replay failed: {error!r}")
        given = job.item_packing.unpack(list(map(np.asarray, item)))
        given = jax.random.fold_in(job.broadcast_args[0], index) if job.is_replicate else given
    steps = report.iteration if report.item is None else (report.item, *report.iteration)
    return dataclasses.replace(report, item=index, input=given, iteration=steps)


def _item(job: Job, index: int) -> list[Array]:
    return [
        x[index]
        if isinstance(x, jax.core.Tracer)
        else jnp.asarray(np.asarray(x[index : index + 1], t.dtype)[0])
        for x, t in job.typed_items
    ]


def _input_names(job: Job, index: int) -> Iterator[str]:
    """Yield the name of each input of an item as the caller would write it, such as `xs[3]`."""

    def paths(structure: Any) -> list[Any]:
        numbered = structure.unflatten(range(structure.num_leaves))
        return [path for path, _ in jax.tree.leaves_with_path(numbered)]

    for path in paths(job.item_packing.structure):
        yield f"xs{jax.tree_util.keystr(path)}[{index}]"
    for path, static in zip(paths(job.template.structure), job.template.static, strict=True):
        if static is None:
            yield f"args[{path[0].idx - job.is_replicate}]{jax.tree_util.keystr(path[1:])}"
