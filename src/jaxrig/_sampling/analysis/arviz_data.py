"""Converts a posterior to ArviZ's groups, names and dimensions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = Mapping[str, np.ndarray]

_NAMES = {"accept_prob": "acceptance_rate", "num_steps": "n_steps"}


def sample_stats(stats: Arrays, kernel: str) -> Arrays:
    """Rename NumPyro's stats to ArviZ's, and add those that follow from them."""
    named = {_NAMES.get(name, name): x for name, x in stats.items()}
    if "potential_energy" in named:
        named["lp"] = -named.pop("potential_energy")
    if kernel == "NUTS" and "n_steps" in named:  # the last doubling may have been cut short
        named["tree_depth"] = np.frexp(named["n_steps"])[1]
    return named


def build(
    drawn: Mapping[str, Arrays],
    observed: Arrays,
    plates: Mapping[str, list[str | None]],
    is_many: bool,
) -> Any:
    """Return ArviZ's container for the `drawn` groups and the observed data."""
    try:
        import arviz
    except ImportError as error:
        raise ImportError("Posterior.to_arviz needs arviz: pip install arviz") from error
    lead, is_old = ["set"] * is_many, arviz.__version__.startswith("0.")

    def valid_name(name: str) -> str:
        """Rename a variable that is named like a dimension, or in a `DataTree` like a path."""
        if name in ("chain", "draw", *lead):
            return f"{name}_"
        return name if is_old else name.replace("/", ".")

    groups = {
        group: {valid_name(k): np.moveaxis(x, 0, 2) if is_many else x for k, x in arrays.items()}
        for group, arrays in drawn.items()
    }
    groups["observed_data"] = {valid_name(name): x for name, x in observed.items()}
    plates = {
        valid_name(site): [x and valid_name(x) for x in names] for site, names in plates.items()
    }
    taken = {name for arrays in groups.values() for name in arrays}

    def dataset(group: str, arrays: Arrays) -> Any:
        outer = ["chain", "draw"] * (group != "observed_data")
        dims = {
            name: lead + _dims(name, x.ndim - len(outer + lead), plates.get(name, []), taken)
            for name, x in arrays.items()
        }
        keyword = "default_dims" if is_old else "sample_dims"
        return arviz.dict_to_dataset(arrays, dims=dims, **{keyword: outer})

    datasets = {group: dataset(group, arrays) for group, arrays in groups.items() if arrays}
    if is_old:
        return arviz.InferenceData(**datasets)
    import xarray

    return xarray.DataTree.from_dict(datasets)


def _dims(site: str, count: int, plates: list[str | None], taken: set[str]) -> list[str]:
    """Name a site's axes after their plates where that name is free, and else as ArviZ does."""
    named = {axis: plate for axis, plate in enumerate(plates) if plate and plate not in taken}
    return [named.get(axis, f"{site}_dim_{axis}") for axis in range(count)]
