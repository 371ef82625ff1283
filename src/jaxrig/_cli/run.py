"""`jaxrig run`: configure, then become the script's own Python process."""

import argparse
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import jaxrig
from jaxrig import _jax_internals, _peers
from jaxrig._cli import launcher, setting_flags
from jaxrig._config import sources, state
from jaxrig._config.choices import Rank, choose_all
from jaxrig._config.declarations import DECLARATIONS, MEMBERSHIP
from jaxrig._config.record import record
from jaxrig._errors import ConfigError, JaxrigError


def main(arguments: argparse.Namespace) -> int:
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        raise JaxrigError("name the script: jaxrig run [settings] script.py [args]")
    if not Path(script[0]).exists():
        raise JaxrigError(f"there is no script {script[0]!r}. Settings go before its name.")

    given = setting_flags.given_in(arguments)
    choices = sources.resolve() | choose_all(given, "argument", Rank.ARGUMENT)
    if arguments.processes is not None:
        if clashes := [DECLARATIONS[name].flag for name in MEMBERSHIP if name in given]:
            raise ConfigError(f"--processes starts a cluster of its own. Leave out {clashes[0]}.")
        count = DECLARATIONS["num_processes"].parse(arguments.processes, "--processes")
        flags = [f"{DECLARATIONS[name].flag}={value}" for name, value in given.items()]
        return launcher.launch(count, state.with_core_count(choices["cores"]).value, flags, script)
    if any(choices[name].value is not None for name in MEMBERSHIP):
        return _run_as_member(given, script)

    jaxrig.configure(**given)
    if "JAX_PLATFORMS" not in os.environ:  # JAX alone might take a device that was passed over
        record.export("JAX_PLATFORMS", _jax_internals.option("jax_platforms"))
        record.publish()

    # JAX has not started in the new process, so the script's own set-up still works.
    command = [sys.executable, "--", *script]
    if sys.platform != "win32":  # there, exec returns to the shell at once
        os.execv(sys.executable, command)
    return subprocess.call(command)


def _run_as_member(given: dict[str, Any], script: list[str]) -> int:
    """In this process, since membership of a cluster would not survive an exec."""
    if _peers.LAUNCHER_VARIABLE in os.environ:
        launcher.end_with_launcher()
    from jaxrig._config import api, leaving

    api.configure_for_script(given)
    sys.argv = script
    sys.path.insert(0, str(Path(script[0]).resolve().parent))
    try:
        runpy.run_path(script[0], run_name="__main__")
    except SystemExit as ending:
        leaving.exit_code = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
        raise
    except JaxrigError as error:  # the command would print it without its traceback
        sys.excepthook(type(error), error, error.__traceback__)
        leaving.exit_code = 1
        return 1
    return 0
