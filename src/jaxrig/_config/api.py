"""`configure`, `settings`, `override`, `prefer` and `require`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from jaxrig._config import first_import  # noqa: F401

# isort: split
from jaxrig import _fork, _jax_internals
from jaxrig._config import applying, flags, logs, platforms, sources, state, values
from jaxrig._config.cache import root_for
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
from jaxrig._config.startup import Restart
from jaxrig._config.transaction import transaction
from jaxrig._errors import ConfigError


def configure(*, restart: Restart = "auto", **settings: Unpack[Keywords]) -> Settings:
    """Set JAX up and start it. Afterwards every setting is in effect, or nothing has changed.

    A setting that is not given here keeps what an earlier call was given. Failing that it comes
    from a parent process, its `JAXRIG_*` variable, JAX's own variable, a settings file, `prefer`,
    or its default.

    Args:
        restart: what to do if JAX is running and a start-up setting must change. "auto" restarts
            it if that is safe, `True` restarts it anyway, and `False` never does.
        **settings: any of the fields of `Settings`.

    Raises:
        ConfigError: if a setting is unknown, has a bad value, or cannot take effect.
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
    """As `configure`, but leave JAX for the script to start, and let its own settings win."""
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
    """The same for a library that is being imported. It gives way to the user."""
    wish = choose_all({name: value}, source, Rank.PREFERRED)
    met = record.applied.get(name)
    if met and met.rank > Rank.PREFERRED:
        return
    if met and met.rank == Rank.DEFAULT and _is_too_late(name, wish[name].value):
        return
    excusable = (ConfigError,) if _jax_internals.is_running() else ()
    with contextlib.suppress(*excusable), _changing() as change:
        record.preferred.update(wish)
        applying.apply([name], change)  # the user's variable or file, if there is one


def settings() -> Settings:
    """The settings in effect now, each with its source. Changes nothing and starts no backend."""
    state.unapplied.cache_clear()
    return applying.settings()


def override(**settings: Unpack[ScopedKeywords]) -> "contextlib._GeneratorContextManager[None]":
    """Change settings within a `with` block or a decorated function, for this thread alone.

    jaxrig's own workers follow the thread that called them. `log_level` alone reaches all threads.

    Raises:
        ConfigError: for a setting that cannot be scoped.
    """
    chosen = choose_all(settings, "override", Rank.ARGUMENT)
    for name in chosen:
        if (timing := DECLARATIONS[name].timing) != "scoped":
            kind = "a start-up setting" if timing == "start-up" else "the whole process's"
            raise ConfigError(
                f"{name} is {kind}, so override cannot scope it. "
                f"Use jaxrig.configure({name}={chosen[name].value!r})."
            )
    return _overriding({name: choice.value for name, choice in chosen.items()})


@contextlib.contextmanager
def _overriding(settings: Mapping[str, Any]) -> Iterator[None]:
    level = settings.get("log_level")
    with state.scope(settings), logs.at_level(level) if level else contextlib.nullcontext():
        yield


def prefer(**settings: Unpack[Keywords]) -> None:
    """For libraries: set these alone, unless the user has chosen or it is too late.

    It starts no backend, and never restarts one. The first preference for a setting stands.
    """
    wishes = choose_all(settings, "prefer", Rank.PREFERRED)
    if names := [name for name in MEMBERSHIP if name in wishes]:
        raise ConfigError(f"{names[0]} is no matter of preference. Give it to jaxrig.configure.")
    with _changing() as change:
        timely = {name: wish for name, wish in wishes.items() if not _is_too_late(name, wish.value)}
        record.preferred = timely | record.preferred
        applying.apply([name for name in timely if _needs_applying(name)], change)


def _is_too_late(name: str, wish: Any) -> bool:
    if name == "x64" and not wish:  # float64 results may already be relied on
        return name in record.applied and bool(record.applied[name].value)
    if name == "platform" and not _jax_internals.is_running():
        return not platforms.likely(wish)  # a preference is no requirement
    was_started = record.flags_read is not None if name == "xla_flags" else False
    return DECLARATIONS[name].timing == "start-up" and (was_started or _jax_internals.is_running())


def _needs_applying(name: str) -> bool:
    applied = record.applied.get(name)
    return applied is None or applied.rank < sources.resolve()[name].rank


def require(**settings: Unpack[Keywords]) -> None:
    """For libraries: check that these settings are in effect. Changes nothing.

    Raises:
        ConfigError: naming each one that is not, and the call that would set them.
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
            expected = platforms.likely("auto")[0].lower() if found == "auto" else found
            return platforms.satisfies(expected, need)
        case "xla_flags":
            added = [*found.items(), *flags.without_count(need).items()]
            return bool(values.combine_flags(added) == found)
        case "cache_dir":
            return bool(root_for(need) == found)
    return need in ("auto", found)


@contextlib.contextmanager
def _changing(restart: Restart = "auto", starts_jax: bool = False) -> Iterator[Change]:
    _fork.refuse_if_forked()
    flags.note_flags_read()
    with transaction() as undo:
        yield Change(undo, restart, starts_jax)
    flags.note_flags_read()
