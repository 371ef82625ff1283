"""`sample` and `sample_many`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.mcmc import MCMCKernel

from jaxrig._inputs import arrays
from jaxrig._parallel import api as parallel
from jaxrig._parallel import options
from jaxrig._parallel.host.checkpoints import chunks
from jaxrig._parallel.options import Devices, Folder
from jaxrig._results import settings
from jaxrig._sampling import arguments, initial_values, models, numpyro_kernel, run, usage_errors
from jaxrig._sampling.arguments import Call, SharedInputs, Static, StaticSettings
from jaxrig._sampling.continuation import Continuation
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.nuts import checkpoint as nuts_checkpoint
from jaxrig._sampling.nuts import sampler as nuts
from jaxrig._sampling.nuts.warmup import MIN_STEPS
from jaxrig._sampling.posterior import Posterior
from jaxrig._sampling.run import Run
from jaxrig._sampling.stepper import Chain, Stepper
from jaxrig._sampling.stored_model import StoredModel
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import PyTree

Adaptation = Literal["auto", "numpyro"]
Init = Mapping[str, Any] | Callable[..., Any] | None

_MAX_DRAWS_FOR_ESS = 32  # times `draws`
_MIN_GROWTH, _MAX_GROWTH, _MARGIN = 1.25, 4, 1.1  # of the draws, in one round towards `ess`


class _Sizes(NamedTuple):
    """The number and the length of the chains, and what is stored of them."""

    chains: int
    warmup: int
    draws: int
    """How many of each chain's draws are stored, after thinning."""
    ess: float | None
    keep: tuple[str, ...] | None
    thin: int


def sample(
    model: Callable[..., object],
    args: Sequence[PyTree] = (),
    kwargs: Mapping[str, PyTree] | None = None,
    *,
    key: int | jax.Array,
    chains: int = 4,
    warmup: int = 1000,
    draws: int = 1000,
    ess: float | None = None,
    keep: str | Iterable[str] | None = None,
    thin: int = 1,
    kernel: Callable[..., MCMCKernel] = NUTS,
    adaptation: Adaptation = "auto",
    init: Init = None,
    devices: Devices = None,
    progress: bool | str | None = None,
    checkpoint: Folder = None,
) -> Posterior:
    """Draw from the posterior of a NumPyro model, with its chains in parallel.

    It warns of float32, divergences, a high R-hat and a low effective sample size.

    Args:
        model: a NumPyro model. Each call sees its globals and attributes as they are then.
        args: the model's arguments. Arrays, lists of numbers and floats are traced, so new values
            compile nothing, unless the model needs them concrete, as for `np.unique`. Ints, bools,
            strings and other objects are static.
        kwargs: its keyword arguments, treated alike.
        key: an int seed or a JAX key. Chain `i` gets `jax.random.fold_in(key, i)`.
        chains: how many chains to run, on any number of devices.
        warmup: the steps in which each chain adapts. They are not kept.
        draws: the steps that each chain takes after that.
        ess: go on until the least bulk and tail effective sample sizes reach this, or the chains
            have taken 32 times `draws`. It counts the sampled sites that are stored.
        keep: the names of the sites to store. By default it stores all.
        thin: store only the last of every so many draws, which leaves `draws // thin`. It counts as
            diverging if any of them did.
        kernel: takes the model and returns a NumPyro kernel.
        adaptation: with "auto", jaxrig runs NUTS itself, and estimates the mass matrix from the
            draws and their gradients, unless the kernel has options for it. "numpyro" runs
            NumPyro's.
        init: starting values by site, for all chains or with a row for each; or a NumPyro
            strategy, such as `init_to_median`. By default the kernel chooses.
        devices: a count or a list of devices, or "local" in a cluster. By default it takes all.
        progress: whether to show a bar, or its label.
        checkpoint: a folder that keeps finished segments, so that the same call can resume.

    Returns:
        A `Posterior`, whose `samples` are shaped (chains, draws, ...).

    Raises:
        NanError: if the log density or its gradient is not finite where a chain starts.
        MemoryLimitError: before the first step, if the draws cannot fit.
        CheckpointError: if the folder is another run's, is in use, or cannot be written.

    Examples:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 99))), obs=y)
        >>> posterior = jaxrig.sample(model, ([2.5, 3.0, 3.5],), key=0)
        >>> print(f"{posterior.samples['mu'].mean():.0f}")
        3
    """
    parallel.refuse_under_transformations("sample")
    call = Call.of(model, args, kwargs)
    sizes = _check_sizes(chains, warmup, draws, ess, keep, thin)
    return _sample(call, (), key, sizes, kernel, adaptation, init, devices, progress, checkpoint)


def sample_many(
    model: Callable[..., object],
    data: PyTree,
    *,
    args: Sequence[PyTree] = (),
    kwargs: Mapping[str, PyTree] | None = None,
    key: int | jax.Array,
    chains: int = 4,
    warmup: int = 1000,
    draws: int = 1000,
    ess: float | None = None,
    keep: str | Iterable[str] | None = None,
    thin: int = 1,
    kernel: Callable[..., MCMCKernel] = NUTS,
    adaptation: Adaptation = "auto",
    init: Init = None,
    devices: Devices = None,
    progress: bool | str | None = None,
    checkpoint: Folder = None,
) -> Posterior:
    """Draw from the posterior of `model(data[i], *args, **kwargs)` for each set `i`, in parallel.

    A set in which a chain cannot start fails alone: its draws are NaN, and a warning names it.

    Args:
        model: a NumPyro model, whose first argument is one set's data.
        data: an array, or a dict or tuple of them, with a row for each set; or a list of the sets.
        args: further arguments, shared by all sets.
        kwargs: keyword arguments, shared by all sets.
        key: an int seed or a JAX key. Set `i` is sampled with `jax.random.fold_in(key, i)`.
        chains: how many chains each set gets.
        warmup: the steps in which each chain adapts. They are not kept.
        draws: the steps that each chain takes after that.
        ess: go on until the least bulk and tail effective sample sizes reach this, or the chains
            have taken 32 times `draws`. It counts the sampled sites that are stored.
        keep: the names of the sites to store. By default it stores all.
        thin: store only the last of every so many draws, which leaves `draws // thin`. It counts as
            diverging if any of them did.
        kernel: takes the model and returns a NumPyro kernel.
        adaptation: "auto" for jaxrig's NUTS and warm-up, or "numpyro" for NumPyro's own.
        init: starting values by site, or a NumPyro strategy. A value may have a row for each set,
            or be shaped (sets, chains, ...).
        devices: a count or a list of devices, or "local" in a cluster. By default it takes all.
        progress: whether to show a bar, or its label.
        checkpoint: a folder that keeps finished segments, so that the same call can resume.

    Returns:
        A `Posterior`, whose `samples` are shaped (sets, chains, draws, ...). Its `ok` says which
        sets started, and `posterior[i]` is the posterior of one.

    Raises:
        NanError: if no set can start.
        MemoryLimitError: before the first step, if the draws cannot fit.
        CheckpointError: if the folder is another run's, is in use, or cannot be written.

    Examples:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 99))), obs=y)
        >>> many = jaxrig.sample_many(model, [[2.5, 3.0, 3.5], [6.0, 7.0, 8.0]], key=0)
        >>> many.samples["mu"].mean(axis=(1, 2)).round().tolist()
        [3.0, 7.0]
    """
    parallel.refuse_under_transformations("sample_many")
    call = Call.of(model, args, kwargs)
    data, sets = arguments.as_data(data, call, init)
    call, sizes = call._replace(data=data), _check_sizes(chains, warmup, draws, ess, keep, thin)
    return _sample(
        call, (sets,), key, sizes, kernel, adaptation, init, devices, progress, checkpoint
    )


def _check_sizes(chains: Any, warmup: Any, draws: Any, ess: Any, keep: Any, thin: Any) -> _Sizes:
    chains = options.as_count("chains", chains, least=1)
    warmup = options.as_count("warmup", warmup, least=0)
    thin = options.as_count("thin", thin, least=1)
    is_number = isinstance(ess, numbers.Real) and not isinstance(ess, bool)
    if ess is not None and not (is_number and 0 < ess < math.inf):
        raise ValueError(f"ess={ess!r} must be a positive number, such as 1000.")
    if keep is not None:
        keep = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
        if not keep or not all(isinstance(site, str) for site in keep):
            raise ValueError(f"keep={list(keep)!r} must name a site, or several.")
    return _Sizes(chains, warmup, run.stored_draws(draws, thin), ess, keep, thin)


def _sample(
    call: Call,
    sets: tuple[int, ...],
    key: int | jax.Array,
    sizes: _Sizes,
    kernel: Callable[..., MCMCKernel],
    adaptation: Adaptation,
    init: Init,
    devices: Devices,
    progress: bool | str | None,
    checkpoint: Folder,
) -> Posterior:
    """Run the chains of `sample` or of `sample_many`. `sets` is () or the number of data sets."""
    folder = options.parse(devices=devices, progress=progress, checkpoint=checkpoint).checkpoint
    options.check_choice("adaptation", adaptation, Adaptation)
    built, init = arguments.build_kernel(kernel, call.model), arguments.as_init(init)
    axes, key = (*sets, sizes.chains), arrays.as_key(key)
    if built.is_ensemble_kernel:
        _check_ensemble(init, axes)
    nuts_options = _own_nuts_options(built, adaptation, sizes.warmup, folder)
    snapshot = _checked_snapshot(call, sizes, math.prod(axes))
    shared = SharedInputs(
        call=snapshot.call,
        kernel=Static.of(kernel),
        init=Static.of(init) if callable(init) else arguments.freeze("init", init),
        key=arguments.freeze("key", key),
        settings=StaticSettings(sizes.warmup, axes if isinstance(init, dict) else ()),
    )
    # A trajectory that meets a NaN is rejected, and does no harm.
    with settings.allowing_nans(), models.explaining_tracers():
        stepper: Stepper
        if nuts_options:
            shared = nuts.with_init_strategy(shared, built)
            stepper = nuts.Nuts(snapshot, shared, nuts_options, math.prod(axes), devices, folder)
        else:
            stepper = numpyro_kernel.NumPyroKernel(shared, built, devices, folder)
        with contextlib.closing(stepper):
            started, sampled = _start(stepper, shared, sets, sizes)
            ended, (samples, stats, gradients) = started.advance(stepper, sizes.draws, progress)
            ok = ended.ok if sets else None
            posterior = Posterior(
                samples=samples,
                stats=stats,
                latent=tuple(site for site in sampled if site in samples),
                kernel=type(built).__name__,
                warmup=sizes.warmup,
                _provenance=settings.provenance(),
                ok=ok,
                thin=sizes.thin,
                _gradients=gradients,
                _plates=snapshot.sites.plates,
                _model=StoredModel.of(snapshot, samples, ok),
                _sequel=Continuation(ended, nuts_options or kernel),
                _dropped=tuple(site for site in sampled if sizes.keep and site not in samples),
            )
            if sizes.ess:
                posterior = _extend_to_ess(posterior, stepper, sizes.ess, progress)
    for message in posterior.warnings:
        warn(message)
    return posterior


def _own_nuts_options(
    kernel: Any, adaptation: Adaptation, warmup: int, folder: Path | None
) -> nuts.NutsOptions | None:
    """Return the options for jaxrig's NUTS, or `None` if NumPyro's kernel must run instead.

    A checkpoint goes on with the sampler that began it.
    """
    is_own = adaptation == "auto" and warmup >= MIN_STEPS and nuts.can_replace(kernel)
    if folder and not is_own and nuts_checkpoint.exists_in(folder):
        raise chunks.refusal(folder, "is from a run with another kernel, warmup or adaptation")
    is_own = is_own and not numpyro_kernel.has_checkpoint_in(folder)
    return nuts.NutsOptions.of(kernel) if is_own else None


def _checked_snapshot(call: Call, sizes: _Sizes, chains: int) -> Snapshot:
    """Take a snapshot of the model, and raise or warn of whatever can be seen before sampling."""
    settings.warn_of_float32("Sampling", "keeps 7 digits of the data, which can shift a posterior")
    snapshot = Snapshot.of(call)
    latent = snapshot.sites.latent.items()
    shapes = [shape for site, shape in latent if sizes.keep is None or site in sizes.keep]
    run.check_memory(shapes, chains * sizes.draws)
    snapshot.check_indices()
    for message in usage_errors.find(call, snapshot.sites):
        warn(message)
    return snapshot


def _start(
    stepper: Stepper, shared: SharedInputs, sets: tuple[int, ...], sizes: _Sizes
) -> tuple[Run, list[str]]:
    """Start the chains, and return their run and the names of the sampled sites.

    A set is dropped if any of its chains is not finite. It is an error if no set is left.
    """
    data_set, number = np.indices((*(sets or (1,)), sizes.chains), np.uint32)
    if stepper.is_ensemble:  # its walkers move together, so they are one item
        data_set = data_set[:, 0]
    else:
        data_set, number = data_set.ravel(), number.ravel()
    chains = stepper.start(Chain(number, data_set if sets else None))
    is_finite, positions = stepper.is_finite(chains), stepper.positions(chains)
    ok = np.asarray(is_finite.reshape(*(sets or (1,)), -1).all(axis=1))
    if not ok.any():
        first, given = int(np.argmin(is_finite)), arguments.thaw(shared)
        position = {site: np.asarray(x)[first] for site, x in positions.items()}
        name = f"No set can start. In the first, chain {first}" if sets else f"Chain {first}"
        raise initial_values.explain_failure(name, given.call.for_set(0), given.init, position)
    if not ok.all():
        chains = jax.tree.map(lambda x: x[ok.repeat(len(x) // len(ok))], chains)
    started = Run(chains, (*sets, sizes.chains), ok, sizes.warmup, 0, sizes.keep, sizes.thin)
    return started, list(positions)


def _extend_to_ess(
    posterior: Posterior, stepper: Stepper, ess: float, progress: bool | str | None
) -> Posterior:
    """Extend the chains in rounds, until the smallest ESS reaches `ess` or a limit is hit."""
    max_draws = _MAX_DRAWS_FOR_ESS * posterior.draws
    while (least := posterior._min_ess) < ess and posterior.draws < max_draws:
        growth = np.clip(_MARGIN * ess / max(least, 1), _MIN_GROWTH, _MAX_GROWTH)
        wanted = min(math.ceil(growth * posterior.draws), max_draws)
        posterior = posterior._extended(stepper, wanted - posterior.draws, progress)
    if least < ess:
        warn(
            f"The least effective sample size is {least:.0f}, short of ess={ess:g}, after "
            f"{_MAX_DRAWS_FOR_ESS} times the draws. Reparameterise the model, or go on with "
            "Posterior.extend."
        )
    return posterior


def _check_ensemble(init: Init, axes: tuple[int, ...]) -> None:
    """Check that an ensemble kernel can move its walkers."""
    if (chains := axes[-1]) % 2:
        raise ValueError(f"chains={chains} must be even: an ensemble kernel moves half at a time.")
    for site, value in init.items() if isinstance(init, dict) else ():
        if value.shape[: len(axes)] != axes or not np.ptp(value, axis=len(axes) - 1).all():
            raise ValueError(
                f"init[{site!r}] is the same for all walkers, and an ensemble moves only along the "
                f"differences between them. Give it {chains} rows that differ, or leave it out."
            )
