"""`jaxrig doctor`: what `configure` finds on this machine, and how to fix each problem."""

import argparse
import importlib.metadata
import json
import platform
import warnings
from typing import Any

import jaxrig
from jaxrig._config.sources import precedence
from jaxrig._support import display, jax_internals
from jaxrig._support.errors import JaxrigError, JaxrigWarning

_PACKAGES = ("jax", "jaxlib", "llvmlite", "numpy", "numpyro", "scipy", "triton")


def main(arguments: argparse.Namespace) -> int:
    report = examine()
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    return 1 if report["problems"] else 0


def examine() -> dict[str, Any]:
    """Configure JAX and return the report, in which errors and warnings are listed as problems."""
    report: dict[str, Any] = {"versions": versions(), "devices": [], "settings": {}}
    report |= {"kernels": [], "tuning": []}
    problems = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxrigWarning)
        try:
            # If `configure` fails, the report shows the values that were asked for.
            report["settings"] = {
                name: {"value": choice.value, "source": f"{choice.source} (not applied)"}
                for name, choice in precedence.resolve().items()
            }
            settings = jaxrig.configure()
            report["settings"] = {
                name: {"value": value, "source": settings.source(name)}
                for name, value in settings.to_dict().items()
            }
            report["devices"] = [describe(device) for device in jaxrig.devices()]
            from jaxrig.kernels import _status

            report["kernels"], unmet = _status.of_kernels()
            report["tuning"] = _status.of_tuning()
            problems += unmet + [
                f"This JAX lacks a private name that jaxrig uses, so {feature} is off. Upgrade "
                "jaxrig, or install an earlier JAX."
                for feature in jax_internals.missing_features()
            ]
        except JaxrigError as error:
            problems.append(str(error))
        except Exception as error:  # a broken JAX can raise anything
            problems.append(
                f"JAX does not work: {type(error).__name__}: {error}\nIf that names a JAX_* "
                "variable, correct it. Otherwise: pip install --force-reinstall jax jaxlib"
            )
    problems += [str(w.message) for w in caught if issubclass(w.category, JaxrigWarning)]
    return report | {"problems": list(dict.fromkeys(problems))}


def versions() -> dict[str, str]:
    """Return the versions of the system, Python, jaxrig, its dependencies and JAX's plugins."""
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # An interrupted pip can leave a folder without metadata.
        if distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"):
            metadata = distribution.metadata
            # The first on the path is the one that Python imports.
            found.setdefault(metadata["Name"].lower().replace("_", "-"), metadata["Version"])
    plugins = sorted(name for name in found if name.startswith("jax-") or name == "libtpu")
    packages = {name: found.get(name, "not installed") for name in (*_PACKAGES, *plugins)}
    system = {"system": platform.platform(), "python": platform.python_version()}
    return {**system, "jaxrig": jaxrig.__version__, **packages}


def describe(device: "jaxrig.DeviceInfo") -> dict[str, Any]:
    return {
        "device": str(device.device),
        "vendor": device.vendor,
        "kind": device.kind,
        "memory": device.memory,
        "fp64": device.supports("fp64"),
    }


def _as_text(report: dict[str, Any]) -> str:
    tables: list[display.Rows] = [list(report["versions"].items())]
    if devices := report["devices"]:
        shown = [d | {"memory": d["memory"] and f"{d['memory'] / 2**30:.1f} GiB"} for d in devices]
        tables.append([list(devices[0]), *(list(device.values()) for device in shown)])
    if settings := report["settings"]:
        rows = [(name, *entry.values()) for name, entry in settings.items()]
        tables.append([("setting", "value", "source"), *rows])
    for entries in filter(None, (report["kernels"], report["tuning"])):
        tables.append([list(entries[0]), *(list(entry.values()) for entry in entries)])
    problems = [f"Problem: {problem}" for problem in report["problems"]] or ["No problems found."]
    return "\n\n".join([*map(display.as_text, tables), *problems])
