"""The result of `sample` and `sample_many`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import jax
import numpy as np

from jaxrig._inputs import arrays, key_order
from jaxrig._parallel import api as parallel
from jaxrig._parallel import options
from jaxrig._parallel.options import Devices
from jaxrig._results import archive, corner, reports, settings
from jaxrig._sampling import run
from jaxrig._sampling.analysis import arviz_data, diagnostics, predictions, tables
from jaxrig._sampling.analysis.tables import Summary
from jaxrig._sampling.continuation import Continuation
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.stepper import Stepper
from jaxrig._sampling.stored_model import StoredModel, reference_draw
from jaxrig._support import display, fork
from jaxrig._support.errors import warn
from jaxrig._support.tracebacks import hide_frames
from jaxrig._support.type_aliases import AxesArray, PyTree

if TYPE_CHECKING:
    import pandas

ArvizData: TypeAlias = Any
"""An `xarray.DataTree`, or before ArviZ 1 its `InferenceData`."""

_SAVED = ("samples", "stats", "latent", "kernel", "warmup")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(reports.Report):
    """The draws of `sample` or `sample_many`, as NumPy arrays. It prints as a table.

    After `sample_many`, every array here has a leading axis over the sets, and `posterior[i]` is
    the posterior of one set. A slice, a list or a mask selects several.

    Attributes:
        samples: each sampled or deterministic site's values, shaped (chains, draws, ...).
        stats: what the kernel records of each draw, shaped (chains, draws). For NUTS that is
            `diverging`, `accept_prob`, `num_steps`, `step_size`, `energy` and `potential_energy`.
        latent: the names of the sampled sites.
        kernel: the name of the kernel.
        warmup: the steps that each chain took before its draws.
        ok: whether each set could start. It is `None` for the posterior of one.
        thin: how many steps there are from one stored draw to the next.
    """

    samples: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    latent: tuple[str, ...]
    kernel: str
    warmup: int
    _provenance: dict[str, Any]
    ok: np.ndarray | None = None
    thin: int = 1
    _gradients: np.ndarray | None = None
    _plates: Mapping[str, list[str | None]] | None = None
    _model: StoredModel = StoredModel()  # noqa: RUF009
    _sequel: Continuation | None = None
    _dropped: tuple[str, ...] = ()
    """The sampled sites that `keep` left out."""

    @property
    def chains(self) -> int:
        """How many chains there are, for each set."""
        return int(self._with_set_axis(jax.tree.leaves(self.samples)[0]).shape[1])

    @property
    def draws(self) -> int:
        """How many draws each chain kept."""
        return int(self._with_set_axis(jax.tree.leaves(self.samples)[0]).shape[2])

    @property
    def divergences(self) -> int:
        """How many of the draws ended in a divergence."""
        return int(self._divergences.sum())

    @property
    def gradients(self) -> int | None:
        """How many gradients all chains evaluated, warm-up included, if the kernel counts them."""
        return None if self._gradients is None else int(np.sum(self._gradients))

    @functools.cached_property
    def warnings(self) -> tuple[str, ...]:
        """The reasons to doubt the draws, judged on the sampled sites that are stored."""
        facts = (self.chains, self.draws), self._divergences, self._started, self.ok is not None
        return tuple(diagnostics.convergence_warnings(self._mixing, *facts))

    @functools.cached_property
    def _mixing(self) -> dict[str, diagnostics.Statistics]:
        """R-hat and the ESS of the sampled sites, or of the others if `keep` dropped them all."""
        sites = self._arrays(self.latent or None)
        return {site: diagnostics.measure_mixing(self._with_set_axis(x)) for site, x in sites}

    @property
    def _min_ess(self) -> float:
        return diagnostics.min_ess(self._mixing)

    def __getitem__(self, sets: Any) -> Self:
        if self.ok is None:
            raise TypeError("This is the posterior of one set. Its draws are in .samples.")
        chosen = np.arange(len(self.ok))[sets]
        if chosen.ndim > 1 or not chosen.size:
            raise IndexError("The index must select one set, or a list of at least one.")
        parts = {"samples": self.samples, "stats": self.stats, "_gradients": self._gradients}
        return dataclasses.replace(
            self,
            ok=self.ok[chosen] if chosen.ndim else None,
            _model=self._model[chosen.reshape(-1)],
            _sequel=self._sequel and self._sequel[chosen],
            **jax.tree.map(lambda x: x[chosen], parts),
        )

    @hide_frames
    def extend(
        self, draws: int, *, devices: Devices = None, progress: bool | str | None = None
    ) -> Self:
        """Let the chains go on from where they stopped, with no new warm-up.

        Args:
            draws: how many more steps each chain takes. They are thinned as the others were.
            devices: a count or a list of devices, or "local" in a cluster. By default it takes all.
            progress: whether to show a bar, or its label.

        Returns:
            A new `Posterior`, with these draws and then the new ones.

        Raises:
            ValueError: if the model or the chains' state is gone, or the model has changed.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)
            >>> jaxrig.sample(model, ([3.5, 4.0, 4.5],), key=0).extend(500).samples["mu"].shape
            (4, 1500)
        """
        parallel.refuse_under_transformations("extend")
        options.parse(devices=devices, progress=progress)
        count = run.stored_draws(draws, self.thin)
        if self._sequel is None:
            raise ValueError(
                "This posterior has no chains that could go on: they never started, or their state "
                "was not saved, as that of NumPyro's own kernels is not. Sample again."
            )
        with settings.original_precision(self._provenance), settings.allowing_nans():
            if (stepper := self._sequel.stepper(self._snapshot("extend"), devices)) is None:
                raise _changed_model_error("extend")
            with contextlib.closing(stepper):
                longer = self._extended(stepper, count, progress)
        for message in longer.warnings:
            warn(message)
        return longer

    def _extended(self, stepper: Stepper, draws: int, progress: bool | str | None) -> Self:
        """Return this posterior with `draws` more stored draws, which `stepper` takes."""
        assert self._sequel is not None
        new_run, more = self._sequel.run.advance(stepper, draws, progress)
        join, axis = key_order.map_leaves, len(new_run.axes)
        return dataclasses.replace(
            self,
            samples=join(lambda *parts: np.concatenate(parts, axis), self.samples, more.samples),
            stats=join(lambda *parts: np.concatenate(parts, axis), self.stats, more.stats),
            _gradients=None if more.gradients is None else self._gradients + more.gradients,
            _sequel=dataclasses.replace(self._sequel, run=new_run),
        )

    @hide_frames
    def summary(
        self, sites: str | Iterable[str] | None = None, *, level: float = tables.LEVEL
    ) -> Summary:
        """Compute the statistics and the diagnostics of the draws.

        Args:
            sites: the name of a site, or several. By default it takes all.
            level: the share of the draws that the interval holds.

        Returns:
            A dict, `summary[site][statistic]`, that prints as a table. The statistics are `mean`,
                `std`, `median`, the ends of the narrowest interval (such as "5.0%" and "95.0%"),
                NumPyro's `n_eff`, and ArviZ's `r_hat`, `ess_bulk` and `ess_tail`. The last four
                are NaN for a constant.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)
            >>> posterior = jaxrig.sample(model, ([3.5, 4.0, 4.5],), key=0)
            >>> print("{mean:.1f} +- {std:.1f}".format(**posterior.summary()["mu"]))
            3.0 +- 0.5
        """
        if not 0 < level < 1:
            raise ValueError(f"level={level!r} must lie between 0 and 1, such as 0.9 for 90%.")
        return Summary(
            {
                name: self._drop_set_axis(diagnostics.describe(self._with_set_axis(x), level))
                for name, x in self._arrays(sites)
            }
        )

    @hide_frames
    def log_likelihood(self) -> dict[str, np.ndarray]:
        """The log density of each observation at each draw, as LOO and WAIC need it.

        Returns:
            An array shaped (chains, draws, ...) for each observed site, and for each factor that
            is an array. A model with neither gives its scalar factors.

        Raises:
            ValueError: if the model is no longer here, or its globals or attributes have changed.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)
            >>> jaxrig.sample(model, ([0.1, 0.5, 0.9],), key=0).log_likelihood()["y"].shape
            (4, 1000, 3)
        """
        self._require_all_sites("log_likelihood")
        with settings.original_precision(self._provenance):
            found = predictions.log_likelihood(
                self._snapshot("log_likelihood"), *self._samples_and_ok
            )
        return self._drop_set_axis(found)  # type: ignore[no-any-return]

    @hide_frames
    def predict(
        self,
        *args: PyTree,
        key: int | jax.Array,
        return_sites: str | Iterable[str] = (),
        **kwargs: PyTree,
    ) -> dict[str, np.ndarray]:
        """Draw new observations from the model, once for each draw of the posterior.

        Args:
            *args: the model's arguments. If there are none and no `kwargs`, it is called as it was
                sampled. For many sets, the first has a row for each.
            key: an int seed or a JAX key.
            return_sites: other sites to return in place of the observed ones, such as a
                deterministic one at new arguments.
            **kwargs: the model's keyword arguments.

        Returns:
            An array shaped (chains, draws, ...) for each observed site. A site is drawn afresh
            whether its `obs` is given or is `None`.

        Raises:
            ValueError: if the model is no longer here, or its globals or attributes have changed.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(x, y=None):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * x), obs=y)
            >>> posterior = jaxrig.sample(model, ([1.0, 2.0], [0.9, 2.1]), key=0)
            >>> posterior.predict([3.0, 4.0, 5.0], key=1)["y"].shape
            (4, 1000, 3)
        """
        sites = [return_sites] if isinstance(return_sites, str) else list(return_sites)
        self._require_all_sites("predict")
        with settings.original_precision(self._provenance):
            snapshot = self._snapshot("predict")
            if args or kwargs:
                observed, sets = snapshot.sites.observed, None if self.ok is None else len(self.ok)
                snapshot = Snapshot.of(self._model.call_with(args, kwargs, sets))
                snapshot.check_indices()
                if not sites and set(observed) <= {
                    *snapshot.sites.observed,
                    *snapshot.sites.latent,
                }:
                    sites = list(observed)
            found = predictions.predict(snapshot, *self._samples_and_ok, arrays.as_key(key), sites)
        return self._drop_set_axis(found)  # type: ignore[no-any-return]

    @hide_frames
    def plot(
        self, sites: str | Iterable[str] | None = None, *, axes: AxesArray | None = None
    ) -> AxesArray:
        """Draw a corner plot: a histogram of each element, and the density of each pair.

        The contours hold 68% and 95% of the draws, and divergences are red. This needs matplotlib.

        Args:
            sites: names of sites, or of elements such as "theta[3]". By default it takes the
                sampled sites. Only the first 12 elements are drawn.
            axes: a square grid of matplotlib axes. By default a new figure is made.

        Returns:
            The grid of axes.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model():
            ...     numpyro.sample("mu", dist.Normal().expand([2]))
            >>> jaxrig.sample(model, key=0).plot().shape
            (2, 2)
        """
        if self.ok is not None:
            raise TypeError("This is the posterior of many sets. Plot one: posterior[i].plot().")
        elements = self._elements((self.latent or None) if sites is None else sites)
        columns = {k: x.astype(float) for k, x in itertools.islice(elements, corner.MAX_QUANTITIES)}
        if not columns:
            raise ValueError("sites names nothing to plot. Leave it out, for the sampled sites.")
        for name in (k for k, x in columns.items() if not np.isfinite(x).all()):
            raise ValueError(f"Some draws of {name} are not finite. Leave it out of sites.")
        diverging = self.stats.get("diverging", np.zeros((self.chains, self.draws), bool))
        return corner.draw(columns, diverging.ravel(), axes)

    @hide_frames
    def to_pandas(self, sites: str | Iterable[str] | None = None) -> pandas.DataFrame:
        """Give the draws as a table, with a row for each draw and a column for each element.

        Args:
            sites: names of sites, or of elements such as "theta[3]". By default it takes all.

        Returns:
            A `DataFrame`, indexed by "chain" and "draw", and first by "set" if there are many.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model():
            ...     numpyro.sample("mu", dist.Normal().expand([2]))
            >>> table = jaxrig.sample(model, key=0).to_pandas()
            >>> list(table), len(table)
            (['mu[0]', 'mu[1]'], 4000)
        """
        import pandas

        sizes = {"chain": self.chains, "draw": self.draws}
        sizes = sizes if self.ok is None else {"set": len(self.ok)} | sizes
        index = pandas.MultiIndex.from_product(map(range, sizes.values()), names=[*sizes])
        return pandas.DataFrame(dict(self._elements(sites)), index)

    def to_dict(self) -> dict[str, Any]:
        """Describe the run in plain lists and numbers, ready for JSON. The draws are left out.

        Returns:
            The summary, the sizes of the run, its warnings, and the settings and versions.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)
            >>> posterior = jaxrig.sample(model, ([3.5, 4.0, 4.5],), key=0)
            >>> record = posterior.to_dict()
            >>> record["chains"], round(record["summary"]["mu"]["mean"])
            (4, 3)
        """
        fields = ("kernel", "chains", "warmup", "draws", "thin", "divergences", "gradients")
        return {
            "summary": reports.plain(dict(self.summary())),
            **{name: getattr(self, name) for name in fields},
            **({} if self.ok is None else {"ok": self.ok.tolist()}),
            "warnings": list(self.warnings),
            **copy.deepcopy(self._provenance),
        }

    @hide_frames
    def to_arviz(
        self, log_likelihood: bool = False, *, predictive: Mapping[str, np.ndarray] | None = None
    ) -> ArvizData:
        """The draws, their stats and the observed data for ArviZ, with plates as dimensions.

        Args:
            log_likelihood: whether to add the pointwise log-likelihood, which `az.loo` needs.
            predictive: the result of `predict`, to add for the predictive plots.

        Returns:
            ArviZ's `DataTree`, or `InferenceData` before ArviZ 1. Many sets lie along the
                dimension `set`, after `chain` and `draw`.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)
            >>> posterior = jaxrig.sample(model, ([3.5, 4.0, 4.5],), key=0)
            >>> posterior.to_arviz(log_likelihood=True).log_likelihood["y"].shape
            (4, 1000, 3)
        """
        drawn = {
            "posterior": dict(self._arrays(None)),
            "sample_stats": arviz_data.sample_stats(self.stats, self.kernel),
            "log_likelihood": self.log_likelihood() if log_likelihood else {},
            "posterior_predictive": dict(predictive or {}),
        }
        observed = self._drop_set_axis(self._model.observed())
        return arviz_data.build(drawn, observed, self._plates or {}, self.ok is not None)

    @hide_frames
    def save(self, path: archive.File) -> None:
        """Write the draws and the model's arguments, but not the model, for `jaxrig.load`.

        Args:
            path: the file, usually named with ".npz". An earlier one is replaced.

        Examples:
            >>> import numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)
            >>> posterior = jaxrig.sample(model, ([3.5, 4.0, 4.5],), key=0)
            >>> posterior.save("posterior.npz")
            >>> jaxrig.load("posterior.npz").samples["mu"].shape
            (4, 1000)
        """
        result = {name: getattr(self, name) for name in _SAVED} | {
            "provenance": self._provenance,
            "ok": self.ok,
            "gradients": self._gradients,
            "plates": self._plates,
            "signature": self._model.signature(),
            "thin": self.thin,
            "dropped": self._dropped,
            "sequel": self._sequel and self._sequel.encode(),
        }
        archive.write(path, "Posterior", result, self._model.inputs)

    @classmethod
    def _restored(cls, result: dict[str, Any], given: dict[str, Any]) -> Self:
        """Rebuild a posterior from what `save` wrote, and the arguments of its model."""
        provenance = result["provenance"]
        return cls(
            **{name: result[name] for name in _SAVED},
            _provenance=provenance,
            ok=result.get("ok"),
            thin=result.get("thin", 1),
            _gradients=result.get("gradients"),
            _sequel=Continuation.decode(result.get("sequel")),
            _dropped=result.get("dropped", ()),
            _plates=result.get("plates"),
            _model=StoredModel(
                None,
                given,
                reference_draw(result["samples"], result.get("ok")),
                result.get("signature"),
                provenance["settings"]["x64"],
            ),
        )

    def _with_model(self, model: Callable[..., Any]) -> Self:
        return dataclasses.replace(self, _model=self._model.with_function(model))

    def _report(self) -> tuple[display.Rows, list[str]]:
        chains = f"{self.chains} chain{'s' * (self.chains > 1)}"
        draws = f"{self.draws} draws" + f" (one in {self.thin})" * (self.thin > 1)
        sizes = f"{self.kernel}: {chains} of {draws}, after {self.warmup} of warm-up"
        sizes += "." if self.ok is None else f", for each of {len(self.ok):,} sets."
        rows = tables.preview(self._arrays(None), self.ok is not None)
        return rows, [tables.INTERVAL_NOTE, sizes, *self.warnings]

    def _with_set_axis(self, tree: PyTree) -> PyTree:
        """Add a leading axis over the sets, if this is the posterior of one."""
        return tree if self.ok is not None else jax.tree.map(lambda x: x[None], tree)

    def _drop_set_axis(self, arrays: dict[str, Any]) -> PyTree:
        """Undo `_with_set_axis`, keeping the order of the names."""
        if self.ok is not None:
            return arrays
        return {name: jax.tree.map(lambda x: x[0], tree) for name, tree in arrays.items()}

    @property
    def _samples_and_ok(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The sites that are arrays, with an axis over the sets, and whether each set started."""
        samples = {site: x for site, x in self.samples.items() if hasattr(x, "shape")}
        return self._with_set_axis(samples), self._started

    @property
    def _started(self) -> np.ndarray:
        """Whether each set started. A single set may be a failed one that was taken from many."""
        if self.ok is not None:
            return self.ok
        firsts = (x[0, 0] for _, x in self._arrays(self.latent or None))
        return np.array([not all(np.isnan(x).all() for x in firsts)])

    @property
    def _divergences(self) -> np.ndarray:
        """The number of divergences in each set."""
        if "diverging" not in self.stats:
            return np.zeros(1, int)
        return np.asarray(
            np.count_nonzero(self._with_set_axis(self.stats["diverging"]), axis=(1, 2))
        )

    def _snapshot(self, method: str) -> Snapshot:
        """Return the model for `method` to use, or raise if it is gone or has changed."""
        fork.refuse_if_forked()
        if not self._model.is_complete:
            raise ValueError(
                f"{method} needs the model, which this posterior does not have. Open a saved one "
                "with jaxrig.load(path, model=model), or if it is from Fit.sample, sample again."
            )
        if (snapshot := self._model.snapshot_if_unchanged()) is None:
            raise _changed_model_error(method)
        return snapshot

    def _require_all_sites(self, method: str) -> None:
        if self._dropped:
            raise ValueError(
                f"{method} needs the draws of every sampled site, and keep= left out "
                f"{', '.join(map(repr, self._dropped))}. Sample again with them."
            )

    def _names(self, sites: str | Iterable[str] | None) -> Iterable[str]:
        """Read a user's `sites`. The default is all of them, with the sampled ones first."""
        if sites is None:
            return dict.fromkeys([*self.latent, *self.samples])
        return [sites] if isinstance(sites, str) else sites

    def _arrays(self, sites: str | Iterable[str] | None) -> tables.Arrays:
        return tables.real_arrays(self.samples, self._names(sites))

    def _elements(self, sites: str | Iterable[str] | None) -> tables.Arrays:
        return tables.elements(self.samples, self._names(sites), self.ok is not None)


def _changed_model_error(method: str) -> ValueError:
    return ValueError(
        f"The model no longer computes what was sampled, so {method} would be wrong: a global or "
        "an attribute that it reads has changed. Restore it, or sample again with that value as an "
        "argument."
    )
