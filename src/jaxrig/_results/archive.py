"""Writes and reads the `.npz` file that a result is saved in. docs/formats.md gives the format."""

import collections
import dataclasses
import json
import os
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
import scipy  # which loads `sparse` only when it is used

from jaxrig._inputs import lazy
from jaxrig._inputs.trees import TextColumn
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._support import atomic
from jaxrig._support.errors import LoadError

FORMAT = 1

T = TypeVar("T")
File: TypeAlias = str | os.PathLike[str]

_HEADER = "jaxrig"
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "fields": collections.OrderedDict}
_DATACLASSES: dict[str, Any] = {}


class NotPlainError(TypeError):
    """A value cannot be saved without pickling it."""


def savable(cls: type[T]) -> type[T]:
    """Let a dataclass of arrays be saved among the inputs. Its name becomes part of the format."""
    _DATACLASSES[cls.__name__] = cls
    return cls


def write(path: File, kind: str, result: dict[str, Any], inputs: dict[str, Any]) -> None:
    """Save a result, and those of its `inputs` that need no pickling.

    Any earlier file at the path stays whole until the new one is complete.
    """
    members: list[np.ndarray] = []
    header: dict[str, Any] = {"format": FORMAT, "kind": kind, "inputs": {}}
    header["result"] = {k: _encode(x, members, any_tree=True) for k, x in result.items()}
    for name, value in inputs.items():
        count = len(members)
        try:
            header["inputs"][name] = _encode(value, members, any_tree=False)
        except NotPlainError:
            del members[count:]
    text = np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8)
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent} is no folder. Create it, or save elsewhere.")
    with atomic.replacing(path, sync=True) as file:
        np.savez(file, *members, **{_HEADER: text})  # type: ignore[arg-type]


def read(path: File) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return a file's kind, result and inputs. The zip's checksums expose any damage."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as members:
                header = json.loads(members[_HEADER].tobytes())
                if header["format"] <= FORMAT:
                    parts = header["result"], header["inputs"]
                    result, inputs = ({k: _decode(x, members) for k, x in p.items()} for p in parts)
                    return header["kind"], result, inputs
        except MemoryError:
            raise
        except Exception as error:  # damage can make the readers of zip and npy raise anything
            raise LoadError(
                f"{path} is damaged, or was not written by a result's save method ({error!r}). "
                "Copy or save it again."
            ) from error
    raise LoadError(f"{path} has format {header['format']}, of a later jaxrig. Upgrade to open it.")


def _encode(value: Any, members: list[np.ndarray], *, any_tree: bool) -> Any:
    """Return a value as JSON, and append its arrays to `members`.

    With `any_tree`, a pytree node of an unknown class is stored as a dict of its fields.
    """

    def each(values: Any) -> list[Any]:
        return [_encode(x, members, any_tree=any_tree) for x in values]

    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, TextColumn):  # the model did not use this column
        return None
    if type(value) in (float, complex):
        return {type(value).__name__: repr(value)}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value, members)
    for name, kind in (_SEQUENCES | _MAPPINGS | _DATACLASSES).items():
        if type(value) is kind:
            items: Any = vars(value) if dataclasses.is_dataclass(value) else value
            return {name: each(items) if name in _SEQUENCES else list(map(each, items.items()))}
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        return {
            "sparse": each(
                [matrix.data, matrix.coords, matrix.shape, scipy.sparse.isspmatrix(value)]
            )
        }
    children = jax.tree.leaves_with_path(value, lambda node: node is not value)
    if not any_tree or lazy.is_lazy(value) or (children and children[0][1] is value):
        raise NotPlainError(f"{value!r} cannot be saved: it is not a tree of arrays and text.")
    return {"fields": [each([jax.tree_util.keystr(k, simple=True), x]) for k, x in children]}


def _encode_array(value: Any, members: list[np.ndarray]) -> Any:
    if is_key_array(value):
        raise NotPlainError("A key cannot be saved. Keep its jax.random.key_data.")
    array = np.asarray(value)
    if array.dtype == object:  # such as labels
        array = np.array([str(x) for x in array.flat], str).reshape(array.shape)
    # NumPy would save bfloat16 and its kin as raw bytes.
    members.append(array.astype(np.float32) if array.dtype.kind == "V" else array)
    return {"array": f"arr_{len(members) - 1}"}


def _decode(node: Any, members: Any) -> Any:
    """Undo `_encode`, reading arrays from the archive's `members`."""
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "array":
        return members[content][()]
    if kind in ("float", "complex"):
        return float(content) if kind == "float" else complex(content)
    if kind == "sparse":
        values, coords, shape, is_matrix = (_decode(x, members) for x in content)
        return (scipy.sparse.csr_matrix if is_matrix else scipy.sparse.csr_array)(
            (values, coords), shape
        )
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode(x, members) for x in content)
    pairs = [(_decode(key, members), _decode(x, members)) for key, x in content]
    return _MAPPINGS[kind](pairs) if kind in _MAPPINGS else _DATACLASSES[kind](**dict(pairs))
