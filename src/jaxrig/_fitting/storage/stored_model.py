"""The model and the data that a `Fit` keeps, and how they pass through a pickle."""

import logging
from typing import Any

import numpy as np

from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.groups import AnyBatch, Groups
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.storage import signatures
from jaxrig._fitting.storage.saved_fits import Call
from jaxrig._jaxpr.reachability.walk import Immutable
from jaxrig._results import pickling

logger = logging.getLogger(__name__)


class StoredModel(Immutable):
    """The model and data of a `Fit`, as a batch of problems. Copies of the fit share this object.

    The subclasses rebuild the batch on demand, or have none. Call the methods at the fit's
    precision.
    """

    why_missing = (
        "which a Fit leaves behind when it passes through jit, map or jax.tree.map. Call fit or "
        "fit_many directly."
    )
    """The end of the error message that begins "... needs the model and the data,"."""

    def __init__(self, batch: AnyBatch | None) -> None:
        self._batch = batch

    def batch(self, estimate: Estimate) -> AnyBatch | None:
        """Return the problems that gave this estimate, or `None` if they are not available."""
        return self._batch

    def pickled(self, estimate: Estimate) -> "StoredModel":
        """Return the object to put in a pickle in place of this one."""
        if (batch := self.batch(estimate)) is None or not np.size(estimate.status):
            return StoredModel(None)
        signature = signatures.of(batch, estimate)
        # The options may name devices, which another process does not have.
        batch = batch.with_options(lambda _: {})
        return Pickled(pickling.try_dumps(batch), signature)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredModel":
        return self


class Loaded(StoredModel):
    """The arguments of a fit that was loaded without its model, kept so it can be saved again."""

    why_missing = "and a file holds no model. Pass it: jaxrig.load(path, model=model)."

    def __init__(self, call: Call | None, p_value: Any = None) -> None:
        super().__init__(None)
        self.call, self.p_value = call, p_value

    def of_sets(self, rows: Any, shape: tuple[int, ...]) -> "Loaded":
        """Select the sets at `rows`, among fits of this shape."""
        p_value = None if self.p_value is None else self.p_value[rows]
        return Loaded(self.call and self.call.of_sets(rows, shape), p_value)

    def pickled(self, estimate: Estimate) -> StoredModel:
        return self


class OneGroup(StoredModel):
    """One group of a long table. The model is traced at the group's length only when needed."""

    why_missing = (
        "but the model fails on this group, or a global or an attribute that it reads has changed "
        "since the fit. Restore that, or fit again."
    )

    def __init__(self, groups: Groups, number: int) -> None:
        self._groups, self._number = groups, number

    def batch(self, estimate: Estimate) -> Batch | None:
        try:
            batch = self._groups.alone(self._number)
            is_same = (model := self._groups.shared.function).again().is_same_as(model)
        except Exception:  # whatever the model raises
            logger.info("The model failed.", exc_info=True)
            return None
        return batch if is_same or signatures.has_deviances(batch, estimate) else None


class Pickled(StoredModel):
    """A batch in pickled form.

    Unpickling traces the model again, which may by then compute something else. So it is put off
    until the model is needed, and the result is checked against a signature.
    """

    why_missing = (
        "but they could not be pickled, or the model has changed since the fit. Use save, and "
        "jaxrig.load(path, model=model)."
    )

    def __init__(self, pickle: bytes | None, signature: np.ndarray) -> None:
        self._pickle, self._signature = pickle, signature

    def batch(self, estimate: Estimate) -> AnyBatch | None:
        batch: AnyBatch | None = pickling.try_loads(self._pickle)
        is_same = batch and signatures.agree(self._signature, signatures.of(batch, estimate))
        return batch if is_same else None

    def pickled(self, estimate: Estimate) -> StoredModel:
        return self
