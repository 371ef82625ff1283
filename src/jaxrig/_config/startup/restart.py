"""Restarting JAX to change a start-up setting, when that is safe."""

import gc
import logging
from typing import Any, Literal

import jax
import jax.extend

from jaxrig._config.cluster import membership
from jaxrig._config.declarations import Change, Choice, Choices, Rank
from jaxrig._config.startup import platforms, resources
from jaxrig._hardware import views
from jaxrig._support import jax_internals
from jaxrig._support.errors import ConfigError, warn

Restart = bool | Literal["auto"]

logger = logging.getLogger(__name__)


def prepare(choices: Choices, change: Change) -> Choices:
    """Join the cluster, count the cores, and stop a running JAX if the choices need a restart.

    Return the choices with numbers for "auto" counts. If JAX cannot be stopped, its running values
    replace the defaults that conflict with them.
    """
    if "coordinator" in choices:
        choices = choices | membership.join(choices)
    if membership.joined and change.starts_jax:
        # Wait here, because JAX would report a ClusterError as a platform that failed to start.
        membership.wait_to_start()
    choices = resources.with_counts(choices)
    if jax_internals.is_running():
        choices |= _stop_if_needed(choices, change.restart)
    return choices


def _stop_if_needed(choices: Choices, restart: Restart) -> Choices:
    """Stop JAX if a setting must change. If that is unsafe, return the running values instead."""
    conflicts = _conflicts(choices)
    if not conflicts:
        return {}
    obstacle = "restart=False was given" if restart is False else None
    if restart == "auto" or membership.joined:
        obstacle = _obstacle_to_restart()
    if obstacle is None:
        logger.info("Restarting JAX to change %s", ", ".join(conflicts))
        jax.extend.backend.clear_backends()
        return {}

    required = [
        name for name in conflicts if choices[name].rank > Rank.DEFAULT or name == "platform"
    ]
    names = required or list(conflicts)
    wanted = ", ".join(f"{name}={choices[name].value!r}" for name in names)
    running = ", ".join(f"{name}={conflicts[name]!r}" for name in names)
    problem = (
        f"{wanted} cannot take effect: JAX is running with {running}, and {obstacle}. Call "
        "jaxrig.configure() before JAX is first used, or pass restart=True and rebuild your arrays."
    )
    if required:
        raise ConfigError(problem)
    warn(f"The default {problem}")
    return {
        name: Choice(conflicts[name], "JAX, already running", Rank.DEFAULT) for name in conflicts
    }


def _conflicts(choices: Choices) -> dict[str, Any]:
    """Return the running JAX's value of each setting that differs from its choice."""
    platform = platforms.in_use()
    running: dict[str, Any] = {
        "cores": resources.xla_threads(),
        "cpu_devices": resources.cpu_devices(),
    }
    if platform != "cpu":
        running["gpu_memory"] = resources.gpu_memory()
    conflicts = {
        n: value for n, value in running.items() if n in choices and choices[n].value != value
    }
    if "platform" in choices and platforms.needs_restart(platform, choices["platform"]):
        conflicts["platform"] = platform
    return conflicts


def _obstacle_to_restart() -> str | None:
    """Return the reason that a restart is unsafe, or `None` if it is safe."""
    if jax.distributed.is_initialized():
        return "it has joined a cluster"
    if others := [name for name in jax.extend.backend.backends() if name != "cpu"]:
        return f"it holds {others[0]} devices"
    if not jax.sharding.get_abstract_mesh().empty:
        return "a mesh of its devices is set"
    if isinstance(jax_internals.option("jax_default_device"), jax.Device):
        return "one of its devices is set as the default"
    if _count_placed_arrays():
        gc.collect()  # they may be garbage in a cycle
    if _count_placed_arrays():
        jax.clear_caches()  # a cached trace holds the arrays that its function captured
        gc.collect()
    if count := _count_placed_arrays():
        return f"{count} live array{' is' if count == 1 else 's are'} tied to it"
    return None


def _count_placed_arrays() -> int:
    """Count the live committed or sharded arrays. Other arrays survive a restart."""
    placed = (x for x in jax.live_arrays() if x.committed or len(x.devices()) > 1)
    return sum(not views.backs_a_view(x) for x in placed)
