"""`define`, which joins a JAX reference, a Triton launch and a tuning space into one function."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig._config import state
from jaxrig._support.errors import did_you_mean, warn
from jaxrig._support.type_aliases import PyTree
from jaxrig._triton import launches
from jaxrig.kernels import _arrays, _choice, _primitive, _trials
from jaxrig.kernels._instance import Definition, Instance
from jaxrig.kernels._tuning import Size

defined: dict[str, Definition] = {}


def define(
    name: str,
    *,
    reference: Callable[..., PyTree],
    launch: Callable[..., PyTree],
    slopes: str | Sequence[str] = (),
    key: Sequence[Size] | None = None,
    candidates: Mapping[str, Iterable[object]] | None = None,
    example: Callable[..., Sequence[jax.Array]] = _trials.uniform_example,
) -> Callable[..., PyTree]:
    """Join a Triton kernel to its plain JAX reference, as a function that JAX can transform.

    Args:
        name: for the log, the cache, and the variable `JAXRIG_KERNEL_<NAME>`.
        reference: takes arrays, and then any keyword-only options, which are static. The new
            function has its signature.
        launch: `launch(call, *arrays, **options, **candidate)` gives the same results for one
            item. It runs Triton by `call(*arrays, kernel=, out_type=, grid=, **constants)`.
        slopes: the arguments whose derivatives the kernel gives along with its value. `launch`
            then also takes `slopes`, and when that is true returns `(value, *slopes)`. Other
            derivatives are the reference's.
        key: the sizes that a tuning result is kept under. By default, each argument's.
        candidates: the values to try for `num_warps`, `num_stages` and each keyword of `launch`.
            The first of each is used where nothing is tuned.
        example: `example(key, *types, **options)` makes arrays for the first-use check and for
            timing. By default they are uniform between 1 and 3.

    Returns:
        A function with the signature of `reference`. It runs in Triton on a GPU where that agrees
            with the reference and is faster, and otherwise as the reference.

    Examples:
        >>> def launch(call, x, *, BLOCK):
        ...     from my_kernels import cube_kernel  # a `triton.jit` function
        ...
        ...     grid = -(-x.size // BLOCK)
        ...     return call(x, kernel=cube_kernel, out_type=x, grid=grid, N=x.size, BLOCK=BLOCK)
        >>> cube = jaxrig.kernels.define(
        ...     "cube", reference=lambda x: x**3, launch=launch, candidates={"BLOCK": [256, 1024]}
        ... )
        >>> with jaxrig.override(kernels="xla"):
        ...     print(cube(jnp.arange(3.0)))
        [0. 1. 8.]
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise ValueError(f"name={name!r} must be lower-case letters, digits and underscores.")
    signature = inspect.signature(reference)
    arguments = _array_parameters(signature)
    key = tuple(map(Size, arguments) if key is None else key)
    slopes = [slopes] if isinstance(slopes, str) else slopes
    for argument in (*slopes, *(size.argument for size in key)):
        if argument not in arguments:
            raise ValueError(
                f"The reference of {name} has no array named {argument!r}."
                f"{did_you_mean(str(argument), arguments)} It takes {', '.join(arguments)}."
            )
    places, space = tuple(map(arguments.index, slopes)), _as_space(candidates or {})
    kernel = Definition(name, reference, launch, arguments, places, key, space, example)
    defined[name] = kernel

    def apply(mode: str, options: tuple[tuple[str, Any], ...], _: Any, *arrays: jax.Array) -> Any:
        typed = _arrays.without_weak_types(arrays)
        return _apply(Instance(kernel, options, launches.types_of(typed)), mode, typed)

    apply.__name__ = name
    jitted = jax.jit(apply, static_argnums=(0, 1, 2))

    @functools.wraps(reference)
    def function(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arrays = _arrays.read(dict(zip(arguments, bound.args, strict=True)))
        kinds = tuple(map(type, bound.kwargs.values()))  # for jit's key, since 4 == 4.0
        return jitted(state.kernel_mode(name), tuple(bound.kwargs.items()), kinds, *arrays)

    function.__name__ = function.__qualname__ = name
    return function


def _array_parameters(signature: inspect.Signature) -> tuple[str, ...]:
    parameters = [p for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError(
            f"The reference takes {signature}. It must name each array and each option, as in "
            "def reference(x, y, *, option)."
        )
    return tuple(p.name for p in parameters)


def _as_space(candidates: Mapping[str, Any]) -> dict[str, list[Any]]:
    space = {}
    for field, values in candidates.items():
        is_list = isinstance(values, Iterable) and type(values) is not str
        space[field] = list(values) if is_list else [values]
        if not space[field]:
            raise ValueError(f"candidates has no value for {field}. List one at least.")
    return space


def _apply(instance: Instance, mode: str, arrays: Sequence[jax.Array]) -> Any:
    warn_of_misspelling(instance.kernel.name)
    results = jax.eval_shape(instance.on_item, *arrays)
    _check_slopes(instance, results)
    request = _choice.request_for(instance.kernel.name, mode)
    if request is None:  # plain operations, which XLA can fuse and `find_nan` can see into
        return instance.on_item(*arrays)
    leaves = _primitive.bind(instance, request, arrays)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _check_slopes(instance: Instance, value: Any) -> None:
    """Check that each argument with a slope holds floats, in a shape that extends the value's."""
    for place in instance.kernel.slopes:
        x, shape = instance.types[place], getattr(value, "shape", None)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(
                f"{instance} has a slope for {instance.kernel.arguments[place]}, which must "
                f"therefore hold floats, not {x.dtype}."
            )
        if shape is None or x.shape[: len(shape)] != shape:
            raise TypeError(
                f"{instance} has slopes, so its value must be one array whose shape begins that of "
                f"{instance.kernel.arguments[place]}, {x.shape}. It is {value}."
            )


def warn_of_misspelling(name: str) -> None:
    """Warn of a `JAXRIG_KERNEL_*` variable that names no kernel but is close to this name."""
    for unknown in state.kernel_modes().keys() - defined.keys():
        if did_you_mean(unknown, [name], cutoff=0.7):
            warn(
                f"The variable JAXRIG_KERNEL_{unknown.upper()} names no kernel. "
                f"Did you mean JAXRIG_KERNEL_{name.upper()}?"
            )
