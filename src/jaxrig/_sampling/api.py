"""`sample` and `sample_many`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.mcmc import MCMCKernel

from jaxrig._errors import warn
from jaxrig._inputs import arrays
from jaxrig._parallel import api as parallel
from jaxrig._parallel import options
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import Devices, Folder
from jaxrig._results import settings
from jaxrig._results.settings import provenance
from jaxrig._sampling import arguments, chain, models, nuts, segments, slips, starts
from jaxrig._sampling.arguments import Call, Sampler, Settings, Static
from jaxrig._sampling.chain import Chain
from jaxrig._sampling.kept_model import KeptModel
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.posterior import Posterior
from jaxrig._sampling.warmup import LEAST_STEPS

Adaptation = Literal["auto", "numpyro"]
Init = Mapping[str, Any] | Callable[..., Any] | None


def sample(
    model: Callable[..., object],
    args: Sequence[PyTree] = (),
    kwargs: Mapping[str, PyTree] | None = None,
    *,
    key: int | jax.Array,
    chains: int = 4,
    warmup: int = 1000,
    draws: int = 1000,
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
        draws: the steps that each chain keeps.
        kernel: takes the model and returns a NumPyro kernel.
        adaptation: with "auto", the mass matrix of NUTS is estimated from the draws and their
            gradients together, unless the kernel has options of its own for it. "numpyro" leaves
            the warm-up to NumPyro.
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
    method = kernel, adaptation, init
    return _sample(call, (), key, chains, warmup, draws, *method, devices, progress, checkpoint)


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
        draws: the steps that each chain keeps.
        kernel: takes the model and returns a NumPyro kernel.
        adaptation: "auto" for jaxrig's warm-up of NUTS, or "numpyro" for NumPyro's own.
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
    call = call._replace(data=data)
    method = kernel, adaptation, init
    return _sample(
        call, (sets,), key, chains, warmup, draws, *method, devices, progress, checkpoint
    )


def _sample(
    call: Call,
    sets: tuple[int, ...],
    key: int | jax.Array,
    chains: int,
    warmup: int,
    draws: int,
    kernel: Callable[..., MCMCKernel],
    adaptation: Adaptation,
    init: Init,
    devices: Devices,
    progress: bool | str | None,
    checkpoint: Folder,
) -> Posterior:
    folder = options.parse(devices=devices, progress=progress, checkpoint=checkpoint).checkpoint
    options.check_choice("adaptation", adaptation, Adaptation)
    chains = options.as_count("chains", chains, least=1)
    warmup = options.as_count("warmup", warmup, least=0)
    draws = options.as_count("draws", draws, least=1)
    built, init = arguments.build_kernel(kernel, call.model), arguments.as_init(init)
    is_ensemble = built.is_ensemble_kernel
    if is_ensemble:
        _check_ensemble(init, (*sets, chains))
    is_whitened = (
        adaptation == "auto"
        and warmup >= LEAST_STEPS
        and nuts.suits(built)
        and not segments.has_numpyros_warmup(folder)
    )
    key = arrays.as_key(key)
    settings.warn_of_float32("Sampling", "keeps 7 digits of the data, which can shift a posterior")
    snapshot = Snapshot.of(call)
    segments.require_room(snapshot.shapes, math.prod(sets) * chains * draws)
    snapshot.refuse_overruns()
    for slip in slips.find(call, snapshot):
        warn(slip)
    sampler = Sampler(
        call=snapshot.call,
        kernel=Static.of(kernel),
        init=Static.of(init) if callable(init) else arguments.freeze("init", init),
        key=arguments.freeze("key", key),
        settings=Settings(warmup, (*sets, chains) if isinstance(init, dict) else (), is_whitened),
    )
    run = segments.Run(sampler, devices, folder)
    # A trajectory that meets a NaN is rejected, and does no harm.
    with settings.allowing_nans(), models.explaining_tracers():
        started = run.start(_number_chains(sets, chains, is_ensemble))
        positions = getattr(started.state, built.sample_field)
        ok = _check_starts(sampler, started, positions, sets)
        kept, gradients = run.finish(
            started, ok.repeat(len(started.number) // len(ok)), draws, progress
        )

    def by_set(x: np.ndarray) -> np.ndarray:
        x = x.swapaxes(1, 2) if is_ensemble else x[:, None]
        return x.reshape(*sets, chains, *x.shape[2:])

    samples, stats = jax.tree.map(by_set, (kept.samples, kept.stats))
    posterior = Posterior(
        samples=samples,
        stats=stats,
        latent=tuple(site for site in positions if site in samples),
        kernel=type(built).__name__,
        warmup=warmup,
        _provenance=provenance(),
        ok=ok if sets else None,
        _gradients=None if gradients is None else gradients.reshape(*sets, chains).sum(axis=-1),
        _plates=snapshot.plates,
        _model=KeptModel.of(snapshot, samples, ok if sets else None),
    )
    for doubt in posterior.warnings:
        warn(doubt)
    return posterior


def _number_chains(sets: tuple[int, ...], chains: int, is_ensemble: bool) -> Chain:
    """An ensemble's walkers move together, so they are one item."""
    data_set, number = np.indices((*(sets or (1,)), chains), np.uint32)
    data_set, number = (
        (data_set[:, 0], number) if is_ensemble else (data_set.ravel(), number.ravel())
    )
    return Chain(number, data_set if sets else None)


def _check_ensemble(init: Init, axes: tuple[int, ...]) -> None:
    if (chains := axes[-1]) % 2:
        raise ValueError(f"chains={chains} must be even: an ensemble kernel moves half at a time.")
    for site, value in init.items() if isinstance(init, dict) else ():
        if value.shape[: len(axes)] != axes or not np.ptp(value, axis=len(axes) - 1).all():
            raise ValueError(
                f"init[{site!r}] is the same for all walkers, and an ensemble moves only along the "
                f"differences between them. Give it {chains} rows that differ, or leave it out."
            )


def _check_starts(
    frozen: Sampler, started: Chain, positions: PyTree, sets: tuple[int, ...]
) -> np.ndarray:
    """Whether all the chains of each set have a finite log density and gradient. Some set must."""
    is_finite = np.ones(len(started.number), bool)
    for field in ("potential_energy", "z_grad"):
        for values in chain.field_of(started.state, field):
            is_finite &= np.isfinite(np.asarray(values)).reshape(len(is_finite), -1).all(axis=1)
    if (ok := is_finite.reshape(*(sets or (1,)), -1).all(axis=1)).any():
        return ok
    first, sampler = int(np.argmin(is_finite)), arguments.thaw(frozen)
    position = {site: np.asarray(x)[first] for site, x in positions.items()}
    name = f"No set can start. In the first, chain {first}" if sets else f"Chain {first}"
    raise starts.explain_failure(name, sampler.call.of_set(0), sampler.init, position)
