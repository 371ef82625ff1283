"""`jaxrig run`: configure, then become the script's own Python process."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import jaxrig
from jaxrig import _jax_internals
from jaxrig._cli import setting_flags
from jaxrig._config.record import record
from jaxrig._errors import JaxrigError


def main(arguments: argparse.Namespace) -> int:
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        raise JaxrigError("name the script: jaxrig run [settings] script.py [args]")
    if not Path(script[0]).exists():
        raise JaxrigError(f"there is no script {script[0]!r}. Settings go before its name.")

    jaxrig.configure(**setting_flags.given_in(arguments))
    if "JAX_PLATFORMS" not in os.environ:  # JAX alone might take a device that was passed over
        record.export("JAX_PLATFORMS", _jax_internals.option("jax_platforms"))
        record.publish()

    # JAX has not started in the new process, so the script's own set-up still works.
    command = [sys.executable, "--", *script]
    if sys.platform != "win32":  # there, exec returns to the shell at once
        os.execv(sys.executable, command)
    return subprocess.call(command)
