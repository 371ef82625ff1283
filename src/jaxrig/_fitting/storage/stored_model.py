"""The model and the data that a `Fit` keeps, and how they pass through a pickle."""

import logging
from typing import Any

import numpy as np

from jaxrig._fitting.display.descriptions import About
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.groups import Groups
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.storage import signatures
from jaxrig._fitting.storage.saved_fits import Call
from jaxrig._jaxpr.reachable import Immutable
from jaxrig._results import pickling, settings

logger = logging.getLogger(__name__)


class StoredModel(Immutable):
    """It never changes, so copies share it."""

    absence = (
        "which a Fit leaves behind when it passes through jit, map or jax.tree.map. Call fit or "
        "fit_many directly. For a saved fit, pass the model: jaxrig.load(path, model=model)."
    )
    """Why there may be no batch, after the words "needs the model and the data"."""

    def __init__(self, batch: Batch | Groups | None) -> None:
        self._batch = batch

    def batch(self, estimate: Estimate, about: About) -> Batch | Groups | None:
        return self._batch

    def pickled(self, estimate: Estimate, about: About) -> "StoredModel":
        if (batch := self.batch(estimate, about)) is None or not np.size(estimate.status):
            return StoredModel(None)
        with settings.as_before(about.provenance):
            signature = signatures.of(batch, estimate)
        # The options may name devices, which another process does not have.
        batch = batch.with_options(lambda _: {})
        return Pickled(pickling.try_dumps(batch), signature)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredModel":
        return self


class Loaded(StoredModel):
    """From a file, without the model. It holds the arguments, so that saving again loses none."""

    def __init__(self, call: Call | None, p_value: Any = None) -> None:
        super().__init__(None)
        self.call, self.p_value = call, p_value

    def of_sets(self, rows: Any, shape: tuple[int, ...]) -> "Loaded":
        p_value = None if self.p_value is None else self.p_value[rows]
        return Loaded(self.call and self.call.of_sets(rows, shape), p_value)

    def pickled(self, estimate: Estimate, about: About) -> StoredModel:
        return self


class OneGroup(StoredModel):
    """One of a table's groups. Its model is traced at its own length only when that is needed."""

    absence = (
        "but the model fails on this group, or a global or an attribute that it reads has changed "
        "since the fit. Restore that, or fit again."
    )

    def __init__(self, groups: Groups, number: int) -> None:
        self._groups, self._number = groups, number

    def batch(self, estimate: Estimate, about: About) -> Batch | None:
        with settings.as_before(about.provenance):
            try:
                batch = self._groups.alone(self._number)
                is_same = (model := self._groups.shared.function).again().is_same_as(model)
            except Exception:  # whatever the model raises
                logger.info("The model failed.", exc_info=True)
                return None
            return batch if is_same or signatures.has_deviances(batch, estimate) else None


class Pickled(StoredModel):
    """Unpickling calls the model again, which may by then compute something else.

    So that waits until the model is needed, and is checked.
    """

    absence = (
        "but they could not be pickled, or the model has changed since the fit. Use save, and "
        "jaxrig.load(path, model=model)."
    )

    def __init__(self, pickle: bytes | None, signature: np.ndarray) -> None:
        self._pickle, self._signature = pickle, signature

    def batch(self, estimate: Estimate, about: About) -> Batch | Groups | None:
        with settings.as_before(about.provenance):
            batch: Batch | Groups | None = pickling.try_loads(self._pickle)
            is_same = batch and signatures.agree(self._signature, signatures.of(batch, estimate))
        return batch if is_same else None

    def pickled(self, estimate: Estimate, about: About) -> StoredModel:
        return self
