"""The settings that are fixed when JAX starts, and restarting it to change them."""

import collections
import contextlib
import gc
import logging
import os
from typing import Any, Literal

import jax
import jax.extend
import numpy as np

from jaxrig import _jax_internals
from jaxrig._config import cluster, flags, platforms, sharing, sources, state, values
from jaxrig._config.declarations import Change, Choice, Choices, Rank
from jaxrig._config.record import record
from jaxrig._config.transaction import set_option
from jaxrig._errors import ConfigError, warn
from jaxrig._hardware import blas, cpu, devices, views

Restart = bool | Literal["auto"]

# Every call through `pmap` or `shard_map` pays for each device; `map` uses all cores regardless.
MOST_DEFAULT_CPU_DEVICES = 64

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_SHAPES_SHOWN = 5

logger = logging.getLogger(__name__)


def settle(choices: Choices, change: Change) -> Choices:
    """Join the cluster, count the cores, and stop a running JAX if these choices need that.

    Returns the choices with no "auto" count left, and with the defaults that had to give way.
    """
    if "coordinator" in choices:
        choices = choices | cluster.join(choices)
    if cluster.joined and change.starts_jax:
        cluster.wait_to_start()  # JAX would make its ClusterError look like a platform's failure
    choices = _with_counts(choices)
    if _jax_internals.is_running():
        choices |= _stop_if_needed(choices, change.restart)
    return choices


def _with_counts(choices: Choices) -> Choices:
    choices = dict(choices)
    if "cores" in choices:
        choices["cores"] = state.with_core_count(choices["cores"], sharing.share_of_cores)
    if "cpu_devices" in choices and choices["cpu_devices"].value == "auto":
        cores = (choices.get("cores") or state.standing("cores")).value
        count = min(cores, MOST_DEFAULT_CPU_DEVICES)
        choices["cpu_devices"] = choices["cpu_devices"]._replace(value=count)
    return choices


def _stop_if_needed(choices: Choices, restart: Restart) -> Choices:
    """Stop JAX if a setting must change. Returns the defaults that gave way instead."""
    clashes = _clashes(choices)
    if not clashes:
        return {}
    obstacle = "restart=False was given" if restart is False else None
    if restart == "auto" or cluster.joined:
        obstacle = _obstacle_to_restart()
    if obstacle is None:
        logger.info("Restarting JAX to change %s", ", ".join(clashes))
        jax.extend.backend.clear_backends()
        return {}

    required = [name for name in clashes if choices[name].rank > Rank.DEFAULT or name == "platform"]
    names = required or list(clashes)
    wanted = ", ".join(f"{name}={choices[name].value!r}" for name in names)
    running = ", ".join(f"{name}={clashes[name]!r}" for name in names)
    problem = (
        f"{wanted} cannot take effect: JAX is running with {running}, and {obstacle}. Call "
        "jaxrig.configure() before JAX is first used, or pass restart=True and rebuild your arrays."
    )
    if required:
        raise ConfigError(problem)
    warn(f"The default {problem}")
    return {name: Choice(clashes[name], "JAX, already running", Rank.DEFAULT) for name in clashes}


def _clashes(choices: Choices) -> dict[str, Any]:
    """The running JAX's value of each setting that differs from the choice."""
    platform = platforms.in_use()
    running: dict[str, Any] = {"cores": _xla_threads(), "cpu_devices": cpu_devices()}
    if platform != "cpu":
        running["gpu_memory"] = gpu_memory()
    clashes = {
        n: value for n, value in running.items() if n in choices and choices[n].value != value
    }
    if "platform" in choices and platforms.must_leave(platform, choices["platform"]):
        clashes["platform"] = platform
    return clashes


def _xla_threads() -> int:
    texts = (os.environ.get(variable, "").strip() for variable in ("PJRT_NPROC", "NPROC"))
    return next((int(text) for text in texts if text.isdecimal()), cpu.visible_cores())


def apply_cores(choice: Choice, change: Change) -> Choice:
    cores = choice.value
    record.export("PJRT_NPROC", str(cores))
    # The variables reach the libraries that are yet to load, and those of children.
    for variable in _BLAS_VARIABLES:
        theirs = record.users_variable(variable)
        asked = (theirs or record.users_variable("OMP_NUM_THREADS") or "").strip()
        is_within = (int(asked) if asked.isdecimal() else cpu.visible_cores()) <= cores
        record.export(variable, theirs if is_within else str(cores))
    budget = cores if cores < cpu.visible_cores() else None
    change.undo.callback(blas.set_budget, blas.set_budget(budget))
    return choice


def cpu_devices() -> int:
    if _jax_internals.is_running():
        return len(devices.host_devices())
    if (count := _jax_internals.option("jax_num_cpu_devices")) >= 0:
        return int(count)
    text = flags.in_environment().get(flags.DEVICE_COUNT, "1")
    return int(text) if text.isdecimal() else 1


def apply_cpu_devices(choice: Choice, change: Change) -> Choice:
    if not choice.value:  # JAX is running without its CPU platform
        return choice
    if not _jax_internals.is_running():
        set_option("jax_num_cpu_devices", choice.value, choice.rank)
    flags.export({flags.DEVICE_COUNT: str(choice.value)})
    # JAX's variable beats the flag, which a child may want to set for itself over a mere default.
    record.export("JAX_NUM_CPU_DEVICES", str(choice.value) if choice.rank > Rank.DEFAULT else None)
    return choice


def gpu_memory() -> float | str:
    if os.environ.get(sources.GPU_PREALLOCATE_VARIABLE) in ("false", "False", "0"):
        return "grow"
    for variable in sources.GPU_FRACTION_VARIABLES:
        with contextlib.suppress(ValueError):  # `sources` warns of it
            return values.positive(os.environ.get(variable))
    return sources.JAX_GPU_FRACTION


def apply_gpu_memory(choice: Choice, change: Change) -> Choice:
    memory = choice.value
    current, deprecated = sources.GPU_FRACTION_VARIABLES
    record.export(sources.GPU_PREALLOCATE_VARIABLE, "false" if memory == "grow" else "true")
    # Under "grow", a fraction of the user's is a ceiling. With none, JAX's own pool may grow too.
    if memory != "grow" and choice.source != sources.GPU_PREALLOCATE_VARIABLE:
        record.export(current, str(memory))
        record.export(deprecated, None)  # JAX refuses to see both
    return choice


def _obstacle_to_restart() -> str | None:
    """Why a restart is not safe, or `None` if it is."""
    if jax.distributed.is_initialized():
        return "it has joined a cluster"
    if others := [name for name in jax.extend.backend.backends() if name != "cpu"]:
        return f"it holds {others[0]} devices"
    if not jax.sharding.get_abstract_mesh().empty:
        return "a mesh of its devices is set"
    if isinstance(_jax_internals.option("jax_default_device"), jax.Device):
        return "one of its devices is set as the default"
    if _count_tied_arrays():
        gc.collect()  # they may be garbage in a cycle
    if _count_tied_arrays():
        jax.clear_caches()  # a kept trace holds what its function captured
        gc.collect()
    if count := _count_tied_arrays():
        return f"{count} live array{' is' if count == 1 else 's are'} tied to it"
    return None


def _count_tied_arrays() -> int:
    """Other arrays move to the new devices when they are next used."""
    placed = (x for x in jax.live_arrays() if x.committed or len(x.devices()) > 1)
    return sum(not views.is_only_memory(x) for x in placed)


def float32_warning() -> str | None:
    narrow = (np.float32, np.complex64)
    shapes = collections.Counter(x.shape for x in jax.live_arrays() if x.dtype in narrow)
    if not shapes:
        return None
    listed = [f"{n} x {shape}" if n > 1 else str(shape) for shape, n in shapes.most_common()]
    shown = ", ".join(listed[:_SHAPES_SHOWN] + ["..."] * (len(listed) > _SHAPES_SHOWN))
    count = shapes.total()
    return (
        f"x64 is now on, but {count} float32 array{' was' if count == 1 else 's were'} made "
        f"earlier and will stay float32: {shown}. Call jaxrig.configure() before making arrays."
    )
