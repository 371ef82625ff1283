"""`bootstrap`: the nonparametric bootstrap of any statistic."""

from __future__ import annotations

import contextlib
import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrig._fitting.bootstrap import user_statistic
from jaxrig._fitting.bootstrap.bca import jackknife_groups
from jaxrig._fitting.bootstrap.replicates import Bootstrap
from jaxrig._fitting.bootstrap.user_statistic import floats_or_nans
from jaxrig._fitting.inputs import functions
from jaxrig._fitting.inputs.bad_values import BadValues
from jaxrig._fitting.options import MapOptions, check_options, inherited
from jaxrig._fitting.result import Fit
from jaxrig._inputs import arrays, key_order, labels, trees, units
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._parallel import api as parallel
from jaxrig._parallel.options import as_count
from jaxrig._results import settings
from jaxrig._support.type_aliases import Array, PyTree

Statistic = Callable[..., PyTree]
Samples = list[PyTree]
"""Independent samples, each a pytree of arrays whose rows are resampled together."""


def bootstrap(
    statistic: Statistic,
    data: PyTree,
    *,
    n: int,
    key: int | jax.Array,
    args: Sequence[PyTree] = (),
    paired: bool = True,
    **options: Unpack[MapOptions],
) -> Bootstrap:
    """Evaluate `statistic(data, *args)` on `n` resamples of the rows of `data`, in parallel.

    Args:
        statistic: a function that JAX can trace. It returns a pytree of numbers, or a `Fit` for
            its parameters. A replicate fails if they are not all finite, or if the fit fails.
        data: an array, or a pytree of arrays of equal length, whose rows stay together. Rows in
            which a masked array is masked are left out.
        n: the number of replicates.
        key: an int seed or a JAX key. Replicate `i` does not depend on `n` or the devices.
        args: further arguments, which are not resampled.
        paired: if false, `data` is a tuple, list or dict of independent samples. Each is like
            `data` above, has its own length, and is resampled alone.
        **options: those of `jaxrig.map`, such as `progress`, `checkpoint` and `max_memory`.

    Returns:
        A `Bootstrap`, with the replicates, their standard error and their intervals.

    Examples:
        >>> means = jaxrig.bootstrap(jnp.mean, jnp.arange(100.0), n=2000, key=0)
        >>> print(means.estimate, f"+- {means.stderr:.0f}")
        49.5 +- 3
    """
    check_options(options)
    parallel.refuse_under_transformations("bootstrap")
    functions.check_callable(statistic, "statistic")
    settings.warn_of_float32(
        "Resampling", "rounds the data to 7 digits, which can hide their scatter"
    )
    units.refuse_mixed(data=data, args=args)
    data, args = trees.with_columns(data, "data", are_rows=True), trees.with_columns(args, "args")
    labels.check({}, {"args": args})
    named, structure = _split_samples(data, paired)
    samples = [_read_sample(sample, name) for name, sample in named.items()]
    n, args = as_count("n", n, least=1), functions.as_arguments(args)
    evaluate = functools.partial(_evaluate, statistic, structure, key_order.of(data))
    evaluate = functions.with_plain_numbers(evaluate, samples, args)
    later = inherited(options)
    on_all = user_statistic.freeze_statistic(evaluate, samples, args)
    with settings.allowing_nans():
        shared = on_all, samples, args
        replicates = parallel.replicate(_resample, n, key=key, args=shared, **options)
    return Bootstrap(
        estimate=user_statistic.call(on_all, samples, args),
        replicates=replicates,
        method="pairs" if paired else "independent",
        p_value=None,
        _jackknives=[_jackknife(evaluate, samples, i, args, later) for i in range(len(samples))],
        _name="value",
        _options=later,
        _provenance=settings.provenance(),
    )


def _split_samples(data: PyTree, paired: bool) -> tuple[dict[str, PyTree], PyTreeDef]:
    """Return the independent samples by name, and the structure that rebuilds `data` from them."""
    found, structure = jax.tree.flatten_with_path(data, lambda node: paired or node is not data)
    if not paired and (not found or jax.tree_util.treedef_is_leaf(structure)):
        raise ValueError(
            f"With paired=False, data must be a tuple, list or dict of samples, such as (a, b), "
            f"but it is {reprlib.repr(data)}."
        )
    return {f"data{jax.tree_util.keystr(path)}": sample for path, sample in found}, structure


def _read_sample(data: PyTree, argument: str) -> PyTree:
    """Validate one sample, and return its rows that are not masked."""
    columns: dict[str, Array] = {}
    masks = []

    def read(value: Any, name: str) -> Array:
        array, mask = arrays.as_numbers_and_mask(value, name)
        columns[name] = array
        if mask is not None:
            masks.append(mask.any(axis=tuple(range(1, mask.ndim))))
        return array

    trees.refuse_lists_of_arrays(data, argument)
    labels.check({argument: data}, {})
    data = trees.map_arrays(read, data, argument)
    lengths = {column.shape[:1] for column in columns.values()}
    if len(lengths) != 1 or lengths == {()} or len(columns) < len(jax.tree.leaves(data)):
        shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in columns.items())
        raise ValueError(
            f"{argument} must hold only arrays of one length, but {shapes or 'it has none'}. Rows "
            "are resampled together; move what is not resampled to args. Independent samples go "
            "side by side in data, with paired=False."
        )
    is_kept = ~functools.reduce(np.logical_or, masks, np.zeros(lengths.pop(), bool))
    for name, column in columns.items():
        is_bad = (np.isnan(column).T & is_kept).T
        BadValues(name, column, is_bad, "Drop that row, or mask it.").refuse()
    if (count := int(is_kept.sum())) < 2:
        raise ValueError(f"{argument} has {count} rows that count. A bootstrap needs at least 2.")
    return key_order.map_leaves(lambda x: x[is_kept].astype(_wide_dtype(x.dtype), copy=False), data)


def _wide_dtype(dtype: np.dtype[Any]) -> type:
    """Return the default type of this kind. JAX would average narrow integers in float32."""
    return {"b": bool, "i": int, "u": int}.get(dtype.kind, float)


def _evaluate(
    statistic: Statistic,
    structure: PyTreeDef,
    order: KeyOrder,
    samples: Samples,
    args: tuple[Any, ...],
) -> PyTree:
    """Call the statistic on the samples in the form of `data`. A `Fit` gives its parameters."""
    data = key_order.restore(structure.unflatten(samples), order)
    result = trees.call_widened(functools.partial(statistic, data), args)
    if isinstance(result, Fit):
        params = result._metadata.layout.in_order(result._estimate.params)
        return floats_or_nans(params, jnp.all(result.converged))
    return floats_or_nans(result)


def _length(sample: PyTree) -> int:
    return len(jax.tree.leaves(sample)[0])


def _take(sample: PyTree, rows: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[rows], sample)


def _resample(
    key: jax.Array, statistic: Statistic, samples: Samples, args: tuple[Any, ...]
) -> PyTree:
    def draw(key: jax.Array, sample: PyTree) -> PyTree:
        count = _length(sample)
        return _take(sample, jax.random.randint(key, (count,), 0, count, jnp.int32))

    keys = jax.random.split(key, len(samples)) if len(samples) > 1 else [key]
    return statistic(list(map(draw, keys, samples)), args)


def _jackknife(
    statistic: Statistic, samples: Samples, which: int, args: tuple[Any, ...], options: MapOptions
) -> Callable[[], PyTree]:
    """Return a function that runs the jackknife of the sample `which`, for when BCa needs it."""
    groups, fewer = jackknife_groups(_length(samples[which])), list(samples)
    fewer[which] = jax.tree.map(lambda x: x[groups.shape[1] :], samples[which])
    # The statistic may need every row, which matters only if the jackknife is run.
    with contextlib.suppress(Exception):
        statistic = user_statistic.freeze_statistic(statistic, fewer, args)
    parts = samples[:which], samples[which], samples[which + 1 :]
    return functools.partial(
        parallel.map, _leave_out, groups, args=(statistic, *parts, args), **options
    )


def _leave_out(
    left_out: Array,
    statistic: Statistic,
    before: Samples,
    sample: PyTree,
    after: Samples,
    args: tuple[Any, ...],
) -> PyTree:
    """Return the statistic without the rows `left_out` of one sample, with the others whole."""
    rows = jnp.delete(jnp.arange(_length(sample)), left_out, assume_unique_indices=True)
    return statistic([*before, _take(sample, rows), *after], args)
