"""The hooks of the `cores`, `cpu_devices` and `gpu_memory` settings."""

import contextlib
import os

from jaxrig._config import flags, state, values
from jaxrig._config.cluster import sharing
from jaxrig._config.declarations import Change, Choice, Choices, Rank
from jaxrig._config.record import record
from jaxrig._config.sources import jax_variables
from jaxrig._config.transaction import set_option
from jaxrig._hardware import blas, cpu, devices
from jaxrig._support import jax_internals

# Every call through `pmap` or `shard_map` pays for each device; `map` uses all cores regardless.
MAX_DEFAULT_CPU_DEVICES = 64

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def with_counts(choices: Choices) -> Choices:
    """Return the choices with "auto" replaced by a number in `cores` and `cpu_devices`."""
    choices = dict(choices)
    if "cores" in choices:
        choices["cores"] = state.with_core_count(choices["cores"], sharing.share_of_cores)
    if "cpu_devices" in choices and choices["cpu_devices"].value == "auto":
        cores = (choices.get("cores") or state.unscoped("cores")).value
        count = min(cores, MAX_DEFAULT_CPU_DEVICES)
        choices["cpu_devices"] = choices["cpu_devices"]._replace(value=count)
    return choices


def xla_threads() -> int:
    """Return the number of cores by which XLA sizes its thread pools."""
    texts = (os.environ.get(variable, "").strip() for variable in ("PJRT_NPROC", "NPROC"))
    return next((int(text) for text in texts if text.isdecimal()), cpu.visible_cores())


def apply_cores(choice: Choice, change: Change) -> Choice:
    cores = choice.value
    record.export("PJRT_NPROC", str(cores))
    # The variables limit BLAS libraries that load later, and those in child processes.
    for variable in _BLAS_VARIABLES:
        theirs = record.user_variable(variable)
        asked = (theirs or record.user_variable("OMP_NUM_THREADS") or "").strip()
        is_within = (int(asked) if asked.isdecimal() else cpu.visible_cores()) <= cores
        record.export(variable, theirs if is_within else str(cores))
    budget = cores if cores < cpu.visible_cores() else None
    change.undo.callback(blas.set_budget, blas.set_budget(budget))
    return choice


def cpu_devices() -> int:
    if jax_internals.is_running():
        return len(devices.host_devices())
    if (count := jax_internals.option("jax_num_cpu_devices")) >= 0:
        return int(count)
    text = flags.in_environment().get(flags.DEVICE_COUNT, "1")
    return int(text) if text.isdecimal() else 1


def apply_cpu_devices(choice: Choice, change: Change) -> Choice:
    if not choice.value:  # JAX is running without its CPU platform
        return choice
    if not jax_internals.is_running():
        set_option("jax_num_cpu_devices", choice.value, choice.rank)
    flags.export({flags.DEVICE_COUNT: str(choice.value)})
    # This variable overrides the flag, so leave it unset for a default: a child may set the flag.
    record.export("JAX_NUM_CPU_DEVICES", str(choice.value) if choice.rank > Rank.DEFAULT else None)
    return choice


def gpu_memory() -> float | str:
    if os.environ.get(jax_variables.GPU_PREALLOCATE_VARIABLE) in ("false", "False", "0"):
        return "grow"
    for variable in jax_variables.GPU_FRACTION_VARIABLES:
        with contextlib.suppress(ValueError):  # `precedence` warns of it
            return values.positive(os.environ.get(variable))
    return jax_variables.JAX_GPU_FRACTION


def apply_gpu_memory(choice: Choice, change: Change) -> Choice:
    memory = choice.value
    current, deprecated = jax_variables.GPU_FRACTION_VARIABLES
    record.export(jax_variables.GPU_PREALLOCATE_VARIABLE, "false" if memory == "grow" else "true")
    # Under "grow", the user's fraction stays, as a ceiling. If the user only turned preallocation
    # on, export no fraction, since without one JAX's pool may grow too.
    if memory != "grow" and choice.source != jax_variables.GPU_PREALLOCATE_VARIABLE:
        record.export(current, str(memory))
        record.export(deprecated, None)  # JAX raises if both are set
    return choice
