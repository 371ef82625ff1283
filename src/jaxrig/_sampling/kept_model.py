"""The model and the data that a `Posterior` keeps, and how they pass through a pickle or a file."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxrig._errors import LoadError
from jaxrig._fitting import pickling
from jaxrig._parallel.inputs import PyTree
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Snapshot

_INPUTS = ("args", "kwargs", "data")


@dataclasses.dataclass(frozen=True, eq=False)
class KeptModel:
    function: Callable[..., Any] | None = None
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Those of `_INPUTS` that have not been left behind."""
    then: Snapshot | np.ndarray | None = None
    """The model as it was sampled, or only its signature."""
    x64: bool = True

    @classmethod
    def of(cls, snapshot: Snapshot, x64: bool) -> Self:
        call = arguments.thaw(snapshot.call)
        inputs = {name: getattr(call, name) for name in _INPUTS}
        return cls(call.model, inputs, snapshot if snapshot.sites else None, x64)

    @property
    def is_whole(self) -> bool:
        return self.function is not None and self.inputs.keys() == set(_INPUTS)

    def signature(self) -> np.ndarray | None:
        if not isinstance(self.then, Snapshot):
            return self.then
        with jax.enable_x64(self.x64):
            return self.then.evaluate("signature")  # type: ignore[no-any-return]

    def observed(self) -> dict[str, np.ndarray]:
        """With a leading axis over the sets. Empty if the model is gone, or has changed."""
        with jax.enable_x64(self.x64):
            snapshot = self.then if isinstance(self.then, Snapshot) else self.unchanged()
            return snapshot.evaluate("observed") if snapshot and snapshot.sites else {}

    def unchanged(self) -> Snapshot | None:
        """The model as it is now, if it is here and computes what it did."""
        if self.function is None or not self.is_whole:
            return None
        now = Snapshot.of(Call(self.function, **self.inputs))
        if isinstance(self.then, Snapshot) and now.call.identity == self.then.call.identity:
            return now
        if (saved := self.signature()) is None:
            return now
        if not now.sites or (fresh := now.evaluate("signature")).shape != saved.shape:
            return None
        tolerance = np.finfo(saved.dtype).eps ** 0.6  # another machine may round otherwise
        return now if np.allclose(fresh, saved, tolerance, tolerance, equal_nan=True) else None

    def completed(self, function: Callable[..., Any]) -> Self:
        """One from a file, with the model that was given to `load`."""
        for name in self.inputs.keys() - set(_INPUTS):
            raise TypeError(f"{name} is not an argument of the sampling. Pass args or kwargs.")
        if missing := [f"{name}=" for name in ("args", "kwargs") if name not in self.inputs]:
            raise LoadError(f"The file lacks the model's arguments. Pass {' and '.join(missing)}.")
        whole = dataclasses.replace(self, function=function, inputs={"data": None} | self.inputs)
        with jax.enable_x64(self.x64):
            if whole.unchanged():
                return whole
        raise LoadError(
            "The model does not compute what was sampled. Pass the same model, with its globals "
            "and arguments as they were."
        )

    def __getitem__(self, sets: np.ndarray) -> Self:
        def choose(data: PyTree) -> PyTree:
            return jax.tree.map(lambda x: np.asarray(x)[sets], data)

        inputs = {name: choose(x) if name == "data" else x for name, x in self.inputs.items()}
        if isinstance(self.then, Snapshot):
            then = self.then.with_data(inputs["data"])
        else:
            then = choose(self.then)
        return dataclasses.replace(self, inputs=inputs, then=then)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = pickling.try_dumps(self.function), pickling.try_dumps(self.inputs)
        return _unpickled, (*parts, self.signature(), self.x64)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _unpickled(function: bytes | None, inputs: bytes | None, *rest: Any) -> KeptModel:
    return KeptModel(pickling.try_loads(function), pickling.try_loads(inputs) or {}, *rest)
