"""Fits as a pandas table or an xarray dataset."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxrig._fitting.inputs.set_axes import Labels
from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.solver.status import FitStatus

if TYPE_CHECKING:
    import pandas
    import xarray


def to_xarray(estimate: Estimate, metadata: Metadata) -> xarray.Dataset:
    import xarray

    dims, coords = _labels(metadata, np.shape(estimate.status))
    variables = {name: (dims, x) for name, x in _columns(estimate, metadata).items()}
    return xarray.Dataset(variables, coords)


def to_pandas(estimate: Estimate, metadata: Metadata) -> pandas.DataFrame:
    import pandas

    shape = np.shape(estimate.status)
    dims, coords = _labels(metadata, shape)
    if len(dims) == 1 and dims[0] not in coords and any(own for own, _ in coords.values()):
        levels = {name: x for name, (own, x) in coords.items() if own}
        index = pandas.MultiIndex.from_frame(pandas.DataFrame(levels))
    else:
        sizes = zip(dims, shape, strict=True)
        axes = [coords[dim][1] if dim in coords else range(size) for dim, size in sizes]
        index = pandas.MultiIndex.from_product(axes or [range(1)], names=dims or None)
    columns = {name: x.ravel() for name, x in _columns(estimate, metadata).items()}
    return pandas.DataFrame(columns, index if index.nlevels > 1 else index.get_level_values(0))


def _labels(metadata: Metadata, shape: tuple[int, ...]) -> Labels:
    """Return the data's labels, or default ones if `jax.tree.map` has since changed the shape."""
    if metadata.labels and len(metadata.labels.dims) == len(shape):
        sizes = dict(zip(metadata.labels.dims, shape, strict=True))
        if all(
            x.shape == tuple(map(sizes.get, dims)) for dims, x in metadata.labels.coords.values()
        ):
            return metadata.labels
    return Labels(("set",) if len(shape) == 1 else tuple(f"set_{i}" for i in range(len(shape))), {})


def _columns(estimate: Estimate, metadata: Metadata) -> dict[str, np.ndarray]:
    """Return the columns by name. One that clashes with a parameter's name is prefixed "fit_"."""
    layout, status = metadata.layout, np.asarray(estimate.status)
    values, errors = (
        np.moveaxis(layout.columns(x), -1, 0) for x in (estimate.params, estimate.stderr)
    )
    ours = {f"{name}_stderr": x for name, x in zip(layout.names, errors, strict=True)}
    ours |= {"deviance": estimate.deviance}
    ours |= {f"deviance_{name}": x for name, x in (estimate.deviances or {}).items()}
    ours |= {} if estimate.dof is None else {"dof": estimate.dof}
    ours |= {"converged": status == FitStatus.CONVERGED}
    ours |= {"at_bound": layout.columns(estimate.at_bound).any(axis=-1)}
    ours |= {"status": np.array([code.name for code in FitStatus])[status]}
    ours = {f"fit_{name}" if name in layout.labels else name: x for name, x in ours.items()}
    columns = dict(zip(layout.names, values, strict=True)) | ours
    return {name: np.asarray(x) for name, x in columns.items()}
