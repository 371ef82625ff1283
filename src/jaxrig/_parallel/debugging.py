"""What a parallel call does under `eager`, `debug_nans` and `debug_infs`, and in `find_nan`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals
from jaxrig._compile import lowering
from jaxrig._compile.target import CompileTarget
from jaxrig._hardware import devices as hardware
from jaxrig._inputs import key_order, modules
from jaxrig._nans import api as nans
from jaxrig._nans import origins, reach
from jaxrig._nans.report import NanReport
from jaxrig._parallel import plain_numbers, traces
from jaxrig._parallel.inputs import Array, Job, PyTree

_TESTS = {"jax_debug_nans": reach.is_nan, "jax_debug_infs": reach.is_inf}


def active_tests() -> list[reach.Test]:
    return [test for option, test in _TESTS.items() if _jax_internals.option(option)]


def without_jaxs_checks() -> contextlib.AbstractContextManager[None]:
    """They could name no item; `check` reads the results instead."""
    return nans.unchecked() if active_tests() else contextlib.nullcontext()


def loop(job: Job, span: range) -> PyTree:
    """Call the function on one concrete item after another."""
    if not span:
        trace = traces.trace(job)
        return trace.rebuild(
            [jnp.zeros((0, *y.shape), y.dtype) for y in trace.program.result_types]
        )
    args, forms = list(map(jnp.asarray, job.broadcast_args)), plain_numbers.eager_forms(job)

    def call(index: int) -> PyTree:
        while len(forms) > 1:  # an array is no key of a dict, and a number has no `astype`
            with contextlib.suppress(AttributeError, TypeError):
                return forms[0].call(_item(job, index), args)
            del forms[0]
        return forms[0].call(_item(job, index), args)

    results = map(call, span)
    return modules.reveal(key_order.map_leaves(lambda *leaves: jnp.stack(leaves), *results))


def is_replaying() -> bool:
    return bool(origins.replaying.value)


def plain_map(job: Job) -> PyTree:
    """For `find_nan`, which should see the user's function and none of the machinery."""
    with jax.named_scope(origins.ITEMS_SCOPE):
        on_item = functools.partial(job.call, broadcast_args=job.broadcast_args)
        return modules.reveal(jax.lax.map(on_item, job.whole_items()))


def check(job: Job, span: range, results: Sequence[Array], batch_size: int) -> None:
    """Raise a `NanError` for the first row that holds a value which the settings forbid."""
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
        fault = nans.first_fault(modules.hide_in_results(result), tests)
        assert fault is not None
        raise nans.as_error(
            _explain(job.with_plain(trace.plain), span[min(rows)], fault, batch_size)
        )


def _explain(job: Job, index: int, fault: nans.Fault, batch_size: int) -> NanReport:
    def call(*inputs: Array) -> PyTree:
        return job.call(inputs[: len(job.items)], inputs[len(job.items) :])

    def in_a_batch(*inputs: Array) -> PyTree:
        """A batch's width changes the order of sums, and so the rounding."""
        copies = [jnp.stack([x] * batch_size) for x in inputs[: len(job.items)]]
        trace = traces.trace(job)
        # Untuned, so that the report names the user's own operations.
        target = CompileTarget.of(hardware.default_devices()[0])._replace(is_tuned=False)
        on_batch = lowering.lower(trace.program.unhoisted(), target)
        results = on_batch(copies, [*trace.captured, *inputs[len(job.items) :]])
        return modules.hide_in_results(trace.rebuild([y[0] for y in results]))

    with without_jaxs_checks():
        item = _item(job, index)
        replay = [*item, *job.broadcast_args], list(_names(job, index)), fault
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
    typed = zip(job.items, job.item_types, strict=True)
    return [
        x[index]
        if isinstance(x, jax.core.Tracer)
        else jnp.asarray(np.asarray(x[index : index + 1], t.dtype)[0])
        for x, t in typed
    ]


def _names(job: Job, index: int) -> Iterator[str]:
    """Of the item's leaves and the broadcast arguments, as the caller would write them."""

    def paths(structure: Any) -> list[Any]:
        numbered = structure.unflatten(range(structure.num_leaves))
        return [path for path, _ in jax.tree.leaves_with_path(numbered)]

    for path in paths(job.item_packing.structure):
        yield f"xs{jax.tree_util.keystr(path)}[{index}]"
    for path, static in zip(paths(job.args_structure), job.static, strict=True):
        if static is None:
            yield f"args[{path[0].idx - job.is_replicate}]{jax.tree_util.keystr(path[1:])}"
