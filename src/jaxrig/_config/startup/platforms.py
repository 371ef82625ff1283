"""Starting JAX on a platform, and explaining why a platform cannot be used."""

import importlib
import importlib.metadata
import importlib.util
import logging
import pkgutil

import jax
import jax.extend
import numpy as np

from jaxrig._config.declarations import Change, Choice
from jaxrig._config.record import record
from jaxrig._config.transaction import set_option
from jaxrig._hardware import allocations, devices, vendors
from jaxrig._support import jax_internals
from jaxrig._support.errors import ConfigError, did_you_mean, warn

_GPU_PLATFORMS = (*vendors.GPU_PLATFORMS, "oneapi")
_INSTALL = {
    "cuda": 'pip install "jax[cuda13]"; or "jax[cuda12]" with a driver older than 580, or a GPU '
    "of compute capability below 7.5, such as a V100",
    "rocm": 'pip install "jax[rocm7-local]"',
    "tpu": 'pip install "jax[tpu]"',
}

logger = logging.getLogger(__name__)


def satisfies(platform: str, wanted: str) -> bool:
    return wanted in ("auto", platform) or (wanted == "gpu" and platform in _GPU_PLATFORMS)


def installed(wanted: str) -> list[str]:
    """Return the platforms that JAX could try for `wanted`, best first."""
    if wanted == "cpu":
        return ["cpu"]
    return [
        name
        for name in jax_internals.registered_platforms()
        if satisfies(name.lower(), wanted)
        and (name != "tpu" or jax_internals.has_tpu_library())
        and (name, wanted) != ("proxy", "auto")  # a remote service, used only when named
    ]


def available(wanted: str) -> list[str]:
    """Return the installed platforms that seem to have a device, without starting any."""
    return [name for name in installed(wanted) if not _why_no_device(name)]


def lacks_float64() -> bool:
    """Return whether `x64` is on and the default device cannot compute in float64."""
    device = jax.local_devices()[0]
    is_plain_cpu = devices.platform_name(device) == "cpu"
    needs_fp64 = jax_internals.option("jax_enable_x64") and not is_plain_cpu
    return needs_fp64 and not devices.supports(device, np.dtype("float64"))


def apply(choice: Choice, change: Change) -> Choice:
    if jax_internals.is_running():
        return choice._replace(value=_keep_running(choice))
    select = _start_best if change.starts_jax else _select_without_starting
    return choice._replace(value=select(choice))


def needs_restart(platform: str, choice: Choice) -> bool:
    """Return whether meeting the choice means leaving `platform`, on which JAX is running."""
    if choice.value != "auto":
        if not (satisfies(platform, choice.value) or installed(choice.value)):
            raise _unavailable_error(choice)  # a restart would not help
        return not satisfies(platform, choice.value)
    was_named = bool(record.exported.get("JAX_PLATFORMS", (None,))[0])
    is_best = platform == available("auto")[0].lower()
    return (was_named and not is_best) or lacks_float64()


def _keep_running(choice: Choice) -> str:
    """Accept the platform that JAX is running on, and return its name."""
    name = in_use()
    if lacks_float64():
        raise float64_error(choice)
    if choice.value != "auto":
        _select_without_starting(choice._replace(value=name))
    elif name == "cpu" and "platform" not in record.applied:
        _warn_of_idle_hardware({})
    return name


def _select_without_starting(choice: Choice) -> str:
    """Make JAX use the chosen platform whenever it starts, and return the platform's name."""
    if choice.value == "auto":
        _select(None, choice)
        return "auto"
    if not (names := available(choice.value)):
        raise _unavailable_error(choice)
    _select(names[0], choice)
    return names[0].lower()


def _start_best(choice: Choice) -> str:
    """Start JAX on the best platform that meets the choice, and return its name."""
    failures = {}
    for name in installed(choice.value):
        if failure := _start(name, choice):
            failures[name] = failure
        elif not lacks_float64():
            break
        elif choice.value == "auto":
            warn(f"Passing over {name}, which has no float64. With x64=False it would be used.")
        else:
            raise float64_error(choice)
        jax.extend.backend.clear_backends()
    else:
        raise _unavailable_error(choice, failures)
    if choice.value == "auto" and name == "cpu":
        _warn_of_idle_hardware(failures)
    return name.lower()


def _start(name: str, choice: Choice) -> str | None:
    """Start JAX on a platform. Return the reason if that fails, and otherwise `None`."""
    _select(name, choice)
    try:
        started = devices.platform_name(jax.local_devices()[0])
    except RuntimeError as error:
        logger.info("%s did not start: %s", name, error)
        return str(error).partition(" (set JAX_PLATFORMS=")[0]
    return None if started == name else "JAX found no device for it"


def _select(name: str | None, choice: Choice) -> None:
    """Name a platform in JAX's options and in the environment. `None` lets JAX choose."""
    # The CPU stays available, for host callbacks.
    listed = name if name in (None, "cpu") else f"{name},cpu"
    set_option("jax_platforms", listed, choice.rank)
    if jax_internals.global_option("jax_platform_name"):
        set_option("jax_platform_name", "")  # it overrides jax_platforms
        record.export("JAX_PLATFORM_NAME", None)
    # Under "auto" a child process chooses for itself, since it may run on another machine.
    record.export("JAX_PLATFORMS", None if choice.value == "auto" else listed)


def _warn_of_idle_hardware(failures: dict[str, str]) -> None:
    if allocations.excludes_gpus():
        return
    present = [name for name in vendors.GPU_PLATFORMS if name not in installed("auto")]
    for name in (*present, *failures):
        # libtpu is often installed where there is no TPU.
        if not _why_no_device(name) and name != "tpu":
            warn(
                f"A {name} device is present, but JAX runs on the CPU: "
                f"{_why_unavailable(name, failures)} Set platform='cpu' if that is what you want."
            )


def float64_error(choice: Choice) -> ConfigError:
    return ConfigError(
        f"platform={choice.value!r} (from {choice.source}) cannot compute in float64. "
        "Set x64=False to use it, or platform='auto' to take one that can."
    )


def _unavailable_error(choice: Choice, failures: dict[str, str] | None = None) -> ConfigError:
    names = [choice.value]
    if choice.value == "gpu":
        present = [
            name for name in vendors.GPU_PLATFORMS if not _why_no_device(name) or _plugins(name)
        ]
        names = present or list(vendors.GPU_PLATFORMS)
    causes = "".join(f"\n  {name}: {_why_unavailable(name, failures or {})}" for name in names)
    hint = did_you_mean(choice.value, {"auto", "cpu", "gpu", *_INSTALL, *installed("auto")})
    is_known = choice.value in ("gpu", *_INSTALL) or installed(choice.value)
    return ConfigError(
        f"platform={choice.value!r} (from {choice.source}) is not available."
        f"{'' if is_known else hint}{causes}\nSet platform='auto' to take the best that works."
    )


def _why_unavailable(name: str, failures: dict[str, str]) -> str:
    """Explain why a platform cannot be used. `failures` has the errors of those that were tried."""
    causes = []
    if absence := _why_no_device(name):
        causes.append(f"there is no device ({absence})")
    failure = next((text for failed, text in failures.items() if failed.lower() == name), None)
    if not installed(name):
        failure = _loading_failure(name)
        if failure is None:
            how = _INSTALL.get(name, "install its maker's JAX plugin")
            causes.append(f"no plugin is installed ({how})")
    if failure and not (absence and installed(name)):
        causes.append(f"its plugin failed ({failure})")
        if name == "cuda":
            causes.append(f"it may be the wrong one ({_INSTALL[name]})")
    return ", and ".join(causes) + "."


def _why_no_device(name: str) -> str | None:
    return vendors.why_no_gpu(name) if name in vendors.GPU_PLATFORMS else None


def _plugins(name: str) -> list[str]:
    """Return the installed plugin modules that would register a platform."""
    modules = {point.value for point in importlib.metadata.entry_points(group="jax_plugins")}
    if spec := importlib.util.find_spec("jax_plugins"):
        found = pkgutil.iter_modules(spec.submodule_search_locations, "jax_plugins.")
        modules.update(module.name for module in found)
    return sorted(module for module in modules if name in module.removeprefix("jax_plugins"))


def _loading_failure(name: str) -> str | None:
    """Load a platform's plugin again to get its error, which JAX only logs. `None` if no plugin."""
    for module in _plugins(name):
        try:
            importlib.import_module(module).initialize()
        except Exception as error:
            return f"{module}: {type(error).__name__}: {error}"
        return f"{module} registered no platform of that name"
    return None


def in_use() -> str:
    """Return the running platform's name, or else the one that JAX's options name, or "auto"."""
    if jax_internals.is_running():
        return devices.platform_name(jax.local_devices()[0]).lower()
    named = jax_internals.global_option("jax_platform_name") or jax_internals.option(
        "jax_platforms"
    )
    return str(named or "auto").partition(",")[0].lower()
