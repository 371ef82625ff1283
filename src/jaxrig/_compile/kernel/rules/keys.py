"""Rules for Threefry, JAX's default random generator. A key is one cell of two 32-bit words."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl as threefry

from jaxrig._compile.kernel.arrays import Unrolled, cell_shape, cellwise, map_cells, ravel, tabulate
from jaxrig._compile.kernel.graph import Graph, Node, Unsupported
from jaxrig._compile.kernel.nests import Nests
from jaxrig._compile.kernel.rules import movement

Word = TypeVar("Word", Node, np.ndarray)

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def is_default(dtype: Any) -> bool:
    """Return whether a type is that of Threefry keys, the only keys that the IR has."""
    return str(dtype) == f"key<{threefry.tag}>"


def as_words(aval: Any) -> Any:
    """Return the type in which a kernel takes an array: keys become pairs of uint32."""
    return jax.core.ShapedArray((*aval.shape, 2), np.uint32) if is_key(aval.dtype) else aval


def wrap(data: Unrolled) -> Unrolled:
    """Turn an array whose last axis holds two words into an array of keys."""
    pair = cellwise(lambda first, second: first.then("key", second), 2)
    return Unrolled(data.shape[:-1], pair(data.cells[..., 0], data.cells[..., 1]))


def zeros(graph: Graph, aval: Any) -> Unrolled:
    """Return an array of any type, keys included, in which all bits are 0."""
    zero = graph.constant(0, np.uint32 if is_key(aval.dtype) else aval.dtype)
    return Unrolled(aval.shape, zero.then("key", zero) if is_key(aval.dtype) else zero)


def unwrap(keys: Unrolled) -> Unrolled:
    """Turn an array of keys into an array whose last axis holds their two words."""
    words = np.array([key.operands for key in keys.cells.flat], object)
    return Unrolled((*keys.shape, 2), words.reshape(cell_shape((*keys.shape, 2))))


def threefry_words(key0: Word, key1: Word, x0: Word, x1: Word) -> tuple[Word, Word]:
    """Apply Threefry-2x32 with 20 rounds (Salmon and others, 2011), to nodes or NumPy arrays."""
    schedule = (key0, key1, key0 ^ key1 ^ _PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0
        x0, x1 = x0 + schedule[group % 3], x1 + schedule[(group + 1) % 3] + group
    return x0, x1


def _threefry_word(word: int, *words: Node) -> Node:
    return threefry_words(*words)[word]


def _threefry(nests: Nests, eqn: JaxprEqn, *operands: Unrolled) -> list[Unrolled]:
    result: Any = eqn.outvars[0].aval
    words = movement.aligned(nests, result.shape, operands)
    return [
        map_cells(functools.partial(_threefry_word, word), result.shape, *words) for word in (0, 1)
    ]


def _iota_words(nests: Nests, eqn: JaxprEqn) -> list[Unrolled]:
    """Return the high and the low word of each element's flat index."""
    graph, shape = nests.graph, eqn.params["shape"]
    low = tabulate(graph, lambda i: graph.index(ravel(i, shape)).astype(np.uint32), shape)
    return [Unrolled(shape, graph.constant(0, np.uint32)), low]


RULES: dict[str, Callable[..., list[Unrolled]]] = {
    "random_wrap": lambda nests, eqn, data: [wrap(data)],
    "random_unwrap": lambda nests, eqn, keys: [unwrap(keys)],
    "threefry2x32": _threefry,
    "iota_2x32_shape": _iota_words,
}


def _for_each(fn: Callable[..., Any], *arrays: Any) -> Any:
    """Map `fn` over the elements of arrays that broadcast together, passing keys as their words."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    arrays = tuple(jax.numpy.broadcast_to(x, shape) for x in arrays)
    mapped = functools.reduce(lambda inner, _: jax.vmap(inner), shape, fn)
    return mapped(*(jax.random.key_data(x) if is_key(x.dtype) else x for x in arrays))


def _new_keys(fn: Callable[..., Any], *arrays: Any) -> Any:
    return jax.random.wrap_key_data(_for_each(fn, *arrays), impl=threefry.name)


def _bits(keys: Any, *, bit_width: int, shape: Any, num_streams: int = 1, **_: Any) -> Any:
    if num_streams > 1:
        raise Unsupported("several streams")
    return _for_each(lambda key: threefry.random_bits(key, bit_width, shape), keys)


# These trace JAX's own functions, which reduce to the primitives above and so give the same bits.
DEFINITIONS: dict[str, Callable[..., Any]] = {
    "random_seed": lambda seeds, **_: _new_keys(threefry.seed, seeds),
    "random_split": lambda keys, shape, **_: _new_keys(lambda k: threefry.split(k, shape), keys),
    "random_fold_in": lambda keys, data, **_: _new_keys(threefry.fold_in, keys, data),
    "random_bits": _bits,
}
