"""`configure`, `settings`, `override`, `prefer` and `require`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from jaxrig._config.sources import first_import  # noqa: F401

# isort: split
from jaxrig._config import applying, flags, state, values
from jaxrig._config.caching.compile_cache import root_for
from jaxrig._config.declarations import (
    DECLARATIONS,
    MEMBERSHIP,
    Change,
    Choices,
    Rank,
    Settings,
    choose_all,
)
from jaxrig._config.keywords import Keywords, ScopedKeywords
from jaxrig._config.record import record
from jaxrig._config.scopes import Scope
from jaxrig._config.sources import precedence
from jaxrig._config.startup import platforms
from jaxrig._config.startup.restart import Restart
from jaxrig._config.transaction import transaction
from jaxrig._support import fork, jax_internals
from jaxrig._support.errors import ConfigError


def configure(*, restart: Restart = "auto", **settings: Unpack[Keywords]) -> Settings:
    """Set JAX up and start it. Call this first, before you make any array.

    With no arguments it turns on float64, takes the best platform, and makes a device of each
    core. Every setting is then read back from JAX, so either all are in effect or nothing has
    changed. A setting that is not given keeps what an earlier call was given. Failing that, it
    comes from a parent process, its `JAXRIG_*` variable, JAX's own variable, a settings file,
    `prefer`, or its default.

    Args:
        restart: what to do if JAX is running and a start-up setting must change. "auto" restarts
            it if that is safe, `True` restarts it anyway, and `False` never does.
        **settings: any of the following.

    Keyword Args:
        x64: Use 64-bit floats and integers. JAX by itself uses 32 bits. The default is True.
        platform: Where to compute: cpu, gpu, cuda, rocm, tpu or a plugin's name. It is an error if
            a named one is missing, while auto takes the best that has the precision. The default is
            'auto'.
        cores: How many cores XLA and BLAS may use. With auto, that is all that the CPU affinity,
            the container and the batch scheduler allow. The default is 'auto'.
        cpu_devices: How many devices the CPU is split into. With auto there is one for each core,
            up to 64. The default is 'auto'.
        debug_nans: Raise an error when a result holds a NaN. The default is False.
        debug_infs: Raise an error when a result holds an infinity. The default is False.
        eager: Compile nothing, so that a debugger or print can see every value. The default is
            False.
        matmul_precision: The precision of matrix products. With high or default, a GPU may use TF32
            or bfloat16. The default is 'highest'.
        deterministic: Make jaxrig's results the same to the last bit from run to run, on a GPU too.
            The default is False.
        gpu_memory: With grow, GPU memory is taken as it is needed. A fraction reserves that share
            at once. The default is 'grow'.
        xla_flags: Flags for the XLA compiler, as a dict or as text. They are merged into XLA_FLAGS.
            The default is {}.
        compiler_tuning: Use jaxrig's compiler options and rewrites, which apply only to its own
            programs. The default is True.
        cache_dir: Where compiled programs are kept between runs: a folder, auto for your cache, or
            off. The default is 'auto'.
        kernels: What runs GPU kernels: auto, xla, triton, or interpret for Triton's source on a
            CPU. The default is 'auto'.
        progress: Show a progress bar. With auto, one appears after 2 s in a terminal or a notebook.
            The default is 'auto'.
        log_level: The level of the logger named jaxrig, such as info or debug. The default is
            'warning'.
        log_dir: A folder in which each process writes a log file. The default is None.
        coordinator: The host:port of a cluster's process 0. With auto, SLURM or Open MPI says which
            it is. The default is None.
        num_processes: How many processes the cluster has. The default is None.
        process_id: This process's number in the cluster, counted from 0. The default is None.
        local_process_id: This process's number on its machine, which picks its GPU and its share of
            the cores. The default is None.
        cluster_timeout: How many seconds to wait for a process that has not started, or that no
            longer answers. The default is 120.

    Returns:
        The settings in effect. They print as a table, with the source of each value.

    Raises:
        ConfigError: if a setting is unknown, has a bad value, or cannot take effect.

    Examples:
        >>> jaxrig.configure(platform="cpu", cpu_devices=2).x64
        True
        >>> len(jax.devices()), jnp.ones(3).dtype.name
        (2, 'float64')
    """
    try:
        restart = values.word_or("auto", values.boolean)(restart)
    except ValueError as allowed:
        raise ConfigError(f"restart={restart!r} is not valid. Allowed: {allowed}.") from None
    given = choose_all(settings, "argument", Rank.ARGUMENT)
    with _changing(restart, starts_jax=True) as change:
        record.given.update(given)
        applying.apply(DECLARATIONS, change)
    return applying.settings()


def configure_for_script(settings: Mapping[str, Any]) -> None:
    """Apply all settings for `jaxrig run`, without starting JAX. The script can override them."""
    given = choose_all(settings, "inherited", Rank.INHERITED)
    with _changing() as change:
        record.given.update(given)
        applying.apply(DECLARATIONS, change)


def configure_one(name: str, value: Any, source: str) -> None:
    """Set one setting as `configure` would, but leave the rest alone and start no backend."""
    given = choose_all({name: value}, source, Rank.ARGUMENT)
    with _changing() as change:
        record.given.update(given)
        applying.apply(given, change)


def suggest_one(name: str, value: Any, source: str) -> None:
    """Set one setting for a library that is being imported, unless the user has chosen a value."""
    preference = choose_all({name: value}, source, Rank.PREFERRED)
    applied = record.applied.get(name)
    if applied and applied.rank > Rank.PREFERRED:
        return
    if applied and applied.rank == Rank.DEFAULT and _is_too_late(name, preference[name].value):
        return
    ignored = (ConfigError,) if jax_internals.is_running() else ()
    with contextlib.suppress(*ignored), _changing() as change:
        record.preferred.update(preference)
        applying.apply([name], change)  # a variable or a settings file may still win


def settings() -> Settings:
    """Read the settings that are in effect now. This changes nothing, and does not start JAX.

    Returns:
        A `Settings`, with an attribute for each setting of `configure`.

    Examples:
        >>> now = jaxrig.settings()
        >>> now.x64, now.source("x64")
        (True, 'default')
    """
    state.unapplied.cache_clear()
    return applying.settings()


def override(**settings: Unpack[ScopedKeywords]) -> Scope:
    """Change settings within a `with` block or a decorated function, for this thread alone.

    jaxrig's own workers follow the thread that called them. `log_level` alone reaches all threads.
    A decorated generator or `async def` has the settings whenever its body runs, and its caller and
    other tasks never do.

    Args:
        **settings: any of `x64`, `debug_nans`, `debug_infs`, `eager`, `matmul_precision`,
            `deterministic`, `compiler_tuning`, `kernels`, `progress` and `log_level`, which
            `configure` describes.

    Returns:
        A context manager, which can also decorate a function.

    Raises:
        ConfigError: for any other setting.

    Examples:
        >>> with jaxrig.override(x64=False):
        ...     print(jnp.ones(3).dtype)
        float32
    """
    chosen = choose_all(settings, "override", Rank.ARGUMENT)
    for name in chosen:
        if (timing := DECLARATIONS[name].timing) != "scoped":
            kind = "a start-up setting" if timing == "start-up" else "the whole process's"
            raise ConfigError(
                f"{name} is {kind}, so override cannot scope it. "
                f"Use jaxrig.configure({name}={chosen[name].value!r})."
            )
    return Scope({name: choice.value for name, choice in chosen.items()})


def prefer(**settings: Unpack[Keywords]) -> None:
    """Ask for settings on behalf of a library, giving way to whatever the user has chosen.

    It sets only what it is given, and only if that is still possible. It never starts or restarts
    JAX. The first preference for a setting stands.

    Args:
        **settings: any of the settings of `configure`, except those that join a cluster.

    Raises:
        ConfigError: if a setting is unknown or has a bad value.

    Examples:
        >>> jaxrig.prefer(matmul_precision="high")
        >>> jaxrig.settings().source("matmul_precision")
        'prefer'
    """
    preferences = choose_all(settings, "prefer", Rank.PREFERRED)
    if names := [name for name in MEMBERSHIP if name in preferences]:
        raise ConfigError(f"{names[0]} is no matter of preference. Give it to jaxrig.configure.")
    with _changing() as change:
        in_time = {
            name: preference
            for name, preference in preferences.items()
            if not _is_too_late(name, preference.value)
        }
        record.preferred = in_time | record.preferred
        applying.apply([name for name in in_time if _needs_applying(name)], change)


def _is_too_late(name: str, preference: Any) -> bool:
    """Return whether a preference can no longer be met, and so must be dropped."""
    if name == "x64" and not preference:  # float64 results may already be relied on
        return name in record.applied and bool(record.applied[name].value)
    if name == "platform" and not jax_internals.is_running():
        return not platforms.available(preference)  # a missing platform is skipped, not an error
    was_started = name == "xla_flags" and record.flags_read is not None
    return DECLARATIONS[name].timing == "start-up" and (was_started or jax_internals.is_running())


def _needs_applying(name: str) -> bool:
    applied = record.applied.get(name)
    return applied is None or applied.rank < precedence.resolve()[name].rank


def require(**settings: Unpack[Keywords]) -> None:
    """Check, on behalf of a library, that some settings are in effect. This changes nothing.

    Args:
        **settings: any of the settings of `configure`, with the values that are needed.

    Raises:
        ConfigError: if one is not in effect. It gives the call that would set it.

    Examples:
        >>> jaxrig.require(x64=True)
        >>> jaxrig.require(debug_nans=True)
        Traceback (most recent call last):
        jaxrig._support.errors.ConfigError: This code requires debug_nans=True, but has ...
    """
    needs = choose_all(settings, "require", Rank.ARGUMENT)
    state.unapplied.cache_clear()
    now = applying.settings()
    unmet: Choices = {n: c for n, c in needs.items() if not _is_met(n, c.value, getattr(now, n))}
    if unmet:
        wanted = ", ".join(f"{name}={need.value!r}" for name, need in unmet.items())
        found = ", ".join(f"{n}={getattr(now, n)!r} ({now.source(n)})" for n in unmet)
        raise ConfigError(
            f"This code requires {wanted}, but has {found}. "
            f"Call jaxrig.configure({wanted}) at the start of the program."
        )


def _is_met(name: str, need: Any, found: Any) -> bool:
    match name:
        case "platform":
            expected = platforms.available("auto")[0].lower() if found == "auto" else found
            return platforms.satisfies(expected, need)
        case "xla_flags":
            added = [*found.items(), *flags.without_device_count(need).items()]
            return bool(values.combine_flags(added) == found)
        case "cache_dir":
            return bool(root_for(need) == found)
    return need in ("auto", found)


@contextlib.contextmanager
def _changing(restart: Restart = "auto", starts_jax: bool = False) -> Iterator[Change]:
    """Open a transaction, and yield the `Change` that the settings' hooks receive."""
    fork.refuse_if_forked()
    flags.note_flags_read()
    with transaction() as undo:
        yield Change(undo, restart, starts_jax)
    flags.note_flags_read()
