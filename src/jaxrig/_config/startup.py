"""The settings that are fixed when JAX starts, and restarting it to change them."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any, Literal

import jax
import jax.extend

from jaxrig import _jax_internals
from jaxrig._config import (
    flag_trial,
    flags,
    joining,
    platforms,
    reading,
    restarting,
    sources,
    state,
)
from jaxrig._config.choices import Choice, Choices, Rank
from jaxrig._config.record import record
from jaxrig._config.writing import set_option
from jaxrig._errors import ConfigError, warn
from jaxrig._hardware import blas, cpu

Restart = bool | Literal["auto"]

# Every call through `pmap` or `shard_map` pays for each device; `map` uses all cores regardless.
MOST_DEFAULT_CPU_DEVICES = 64

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

logger = logging.getLogger(__name__)


def apply(
    choices: Choices,
    *,
    restart: Restart,
    start: bool,
    cache: Path | None,
    undo: contextlib.ExitStack,
) -> Choices:
    """Put these start-up settings into effect, and return them as they were met."""
    if "xla_flags" in choices:
        _apply_flags(choices["xla_flags"], cache)
    if "coordinator" in choices:
        choices = choices | joining.join(choices)
    choices = _with_counts(choices)
    if _jax_internals.is_running():
        choices |= _stop_if_needed(choices, restart)
    is_running = _jax_internals.is_running()

    if "cores" in choices:
        _apply_cores(choices["cores"].value, undo)
    if "cpu_devices" in choices and choices["cpu_devices"].value:
        _apply_cpu_devices(choices["cpu_devices"], is_running)
    if "gpu_memory" in choices:
        _apply_gpu_memory(choices["gpu_memory"].value)
    if platform := choices.get("platform"):
        if is_running:
            name = _keep_platform(platform)
        else:
            name = platforms.start(platform) if start else platforms.name_for_later(platform)
        choices["platform"] = platform._replace(value=name)
    return choices


def _with_counts(choices: Choices) -> Choices:
    choices = dict(choices)
    if "cores" in choices:
        choices["cores"] = state.with_core_count(choices["cores"], joining.share_of)
    if "cpu_devices" in choices and choices["cpu_devices"].value == "auto":
        cores = (choices.get("cores") or state.standing("cores")).value
        count = min(cores, MOST_DEFAULT_CPU_DEVICES)
        choices["cpu_devices"] = choices["cpu_devices"]._replace(value=count)
    return choices


def _apply_flags(choice: Choice, cache: Path | None) -> None:
    if record.flags_read is None:
        flag_trial.check(choice, cache)
    else:
        late = [
            name for name, value in choice.value.items() if record.flags_read.get(name) != value
        ]
        if choice.rank == Rank.ARGUMENT and "xla_flags" in record.applied:
            late += record.applied["xla_flags"].value.keys() - choice.value.keys()
        if late:
            raise ConfigError(
                f"xla_flags (from {choice.source}) cannot change {', '.join(late)}: XLA reads its "
                "flags once, and has. Set them before JAX is first used, in a new process."
            )
    flags.export(choice.value)


def _stop_if_needed(choices: Choices, restart: Restart) -> Choices:
    """Stop JAX if a setting must change. Returns the defaults that gave way instead."""
    clashes = _clashes(choices)
    if not clashes:
        return {}
    obstacle = "restart=False was given" if restart is False else None
    if restart == "auto" or joining.joined:
        obstacle = restarting.obstacle()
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
    platform = reading.read("platform")
    running = {"cores": _xla_threads(), "cpu_devices": reading.read("cpu_devices")}
    if platform != "cpu":
        running["gpu_memory"] = reading.read("gpu_memory")
    clashes = {
        n: value for n, value in running.items() if n in choices and choices[n].value != value
    }
    if "platform" in choices and _must_leave(platform, choices["platform"]):
        clashes["platform"] = platform
    return clashes


def _must_leave(platform: str, choice: Choice) -> bool:
    if choice.value != "auto":
        if not (platforms.satisfies(platform, choice.value) or platforms.installed(choice.value)):
            raise platforms.missing(choice)  # a restart would not help
        return not platforms.satisfies(platform, choice.value)
    was_named = bool(record.exported.get("JAX_PLATFORMS", (None,))[0])
    is_best = platform == platforms.likely("auto")[0].lower()
    return (was_named and not is_best) or platforms.lacks_precision()


def _keep_platform(choice: Choice) -> str:
    name: str = reading.read("platform")
    if platforms.lacks_precision():
        raise platforms.no_precision(choice)
    if choice.value != "auto":
        platforms.name_for_later(choice._replace(value=name))
    elif name == "cpu" and "platform" not in record.applied:
        platforms.warn_of_idle_hardware({})
    return name


def _xla_threads() -> int:
    texts = (os.environ.get(variable, "").strip() for variable in ("PJRT_NPROC", "NPROC"))
    return next((int(text) for text in texts if text.isdecimal()), cpu.visible_cores())


def _apply_cores(cores: int, undo: contextlib.ExitStack) -> None:
    record.export("PJRT_NPROC", str(cores))
    # The variables reach the libraries that are yet to load, and those of children.
    for variable in _BLAS_VARIABLES:
        theirs = record.users_variable(variable)
        asked = (theirs or record.users_variable("OMP_NUM_THREADS") or "").strip()
        is_within = (int(asked) if asked.isdecimal() else cpu.visible_cores()) <= cores
        record.export(variable, theirs if is_within else str(cores))
    undo.callback(blas.set_budget, blas.set_budget(cores if cores < cpu.visible_cores() else None))


def _apply_cpu_devices(choice: Choice, is_running: bool) -> None:
    if not is_running:
        set_option("jax_num_cpu_devices", choice.value, choice.rank)
    flags.export({flags.DEVICE_COUNT: str(choice.value)})
    # JAX's variable beats the flag, which a child may want to set for itself over a mere default.
    record.export("JAX_NUM_CPU_DEVICES", str(choice.value) if choice.rank > Rank.DEFAULT else None)


def _apply_gpu_memory(memory: float | str) -> None:
    current, deprecated = sources.GPU_FRACTION_VARIABLES
    record.export(sources.GPU_PREALLOCATE_VARIABLE, "false" if memory == "grow" else "true")
    if memory != "grow":  # under "grow", a fraction of the user's is a ceiling
        record.export(current, str(memory))
        record.export(deprecated, None)  # JAX refuses to see both
