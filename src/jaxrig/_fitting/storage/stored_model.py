"""The model and the data that a `Fit` keeps, and how they pass through a pickle."""

import dataclasses
from typing import Any

import numpy as np

from jaxrig._fitting.display.descriptions import About
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.storage import signatures
from jaxrig._fitting.storage.saved_fits import Call
from jaxrig._jaxpr.reachable import Immutable
from jaxrig._results import pickling, settings


class StoredModel(Immutable):
    """It never changes, so copies share it."""

    def __init__(self, batch: Batch | None) -> None:
        self._batch = batch

    def batch(self, estimate: Estimate, about: About) -> Batch | None:
        return self._batch

    def pickled(self, estimate: Estimate, about: About) -> "StoredModel":
        if (batch := self._batch) is None or not np.size(estimate.status):
            return StoredModel(None)
        with settings.as_before(about.provenance):
            signature = signatures.of(batch, estimate)
        # The options may name devices, which another process does not have.
        batch = dataclasses.replace(batch, options={})
        return Pickled(pickling.try_dumps(batch), signature)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredModel":
        return self


class Loaded(StoredModel):
    """From a file, without the model. It holds the arguments, so that saving again loses none."""

    def __init__(self, call: Call | None) -> None:
        super().__init__(None)
        self.call = call

    def of_sets(self, rows: Any, shape: tuple[int, ...]) -> "Loaded":
        return Loaded(self.call and self.call.of_sets(rows, shape))

    def pickled(self, estimate: Estimate, about: About) -> StoredModel:
        return self


class Pickled(StoredModel):
    """Unpickling calls the model again, which may by then compute something else.

    So that waits until the model is needed, and is checked.
    """

    def __init__(self, pickle: bytes | None, signature: np.ndarray) -> None:
        self._pickle, self._signature = pickle, signature

    def batch(self, estimate: Estimate, about: About) -> Batch | None:
        with settings.as_before(about.provenance):
            batch: Batch | None = pickling.try_loads(self._pickle)
            is_same = batch and signatures.agree(self._signature, signatures.of(batch, estimate))
        return batch if is_same else None

    def pickled(self, estimate: Estimate, about: About) -> StoredModel:
        return self
