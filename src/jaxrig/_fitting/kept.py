"""The model and the data that a `Fit` keeps, and how they pass through a pickle."""

import dataclasses
from typing import Any

import numpy as np

from jaxrig._fitting import calls, pickling, signatures
from jaxrig._fitting.descriptions import About
from jaxrig._fitting.many import Sets, Source
from jaxrig._fitting.problems import Estimate
from jaxrig._fitting.saved_fits import Call
from jaxrig._jaxpr.reachable import Immutable


class Kept(Immutable):
    """It never changes, so copies share it."""

    def __init__(self, source: Source | None) -> None:
        self._source = source

    def source(self, estimate: Estimate, about: About) -> Source | None:
        return self._source

    def pickled(self, estimate: Estimate, about: About) -> "Kept":
        if (source := self._source) is None or not np.size(estimate.status):
            return Kept(None)
        with calls.as_before(about.provenance):
            signature = signatures.of(source, estimate)
        # The options may name devices, which another process does not have.
        source = dataclasses.replace(source, options={}) if isinstance(source, Sets) else source
        return Pickled(pickling.try_dumps(source), signature)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kept":
        return self


class Loaded(Kept):
    """From a file, without the model. It holds the arguments, so that saving again loses none."""

    def __init__(self, call: Call | None) -> None:
        super().__init__(None)
        self.call = call

    def of_sets(self, rows: Any, shape: tuple[int, ...]) -> "Loaded":
        return Loaded(self.call and self.call.of_sets(rows, shape))

    def pickled(self, estimate: Estimate, about: About) -> Kept:
        return self


class Pickled(Kept):
    """Unpickling calls the model again, which may by then compute something else.

    So that waits until the model is needed, and is checked.
    """

    def __init__(self, pickle: bytes | None, signature: np.ndarray) -> None:
        self._pickle, self._signature = pickle, signature

    def source(self, estimate: Estimate, about: About) -> Source | None:
        with calls.as_before(about.provenance):
            source: Source | None = pickling.try_loads(self._pickle)
            is_same = source and signatures.agree(self._signature, signatures.of(source, estimate))
        return source if is_same else None

    def pickled(self, estimate: Estimate, about: About) -> Kept:
        return self
