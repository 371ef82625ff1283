"""Runs code in fresh processes, since start-up settings can be tested nowhere else."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
_SITE = ROOT / "tests" / "fresh_site"

# For a test that makes some fits fail, and checks their statuses.
allows_failed_fits = pytest.mark.filterwarnings("ignore:.*fits? failed:jaxrig.JaxrigWarning")

_SETTINGS = (
    "JAX",
    "_JAXRIG",
    "XLA_",
    "MALLOC_",
    "TRITON_INTERPRET",
    "PJRT_",
    "NPROC",
    "OMP_NUM",
    "OPENBLAS_NUM",
    "MKL_NUM",
)
_ALLOCATIONS = ("SLURM_", "OMPI_", "PMI", "PBS_", "LSB_", "PE_HOSTFILE", "NCPUS", "NSLOTS")

_PYTHONPATH = [
    str(Path(p).absolute()) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p
]

_PRELUDE = """\
import os, sys, warnings
from contextlib import contextmanager
import jaxrig

warnings.simplefilter("error", jaxrig.JaxrigWarning)

@contextmanager
def raises(*words, kind=jaxrig.ConfigError):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError("nothing was raised")

@contextmanager
def warns_once(*words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 1 and all(word in messages[0] for word in words), messages

def is_running():
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
"""


def clean_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS + _ALLOCATIONS)}


class FreshPython:
    """Python in a folder of its own, with a home and a cache of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.env = clean_environment() | {
            "HOME": str(folder),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "PYTHONPATH": os.pathsep.join([str(folder / "site"), str(_SITE), *_PYTHONPATH]),
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def start(self, *words, **env):
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            env=self.env | env,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def python(self, *words, **env):
        with self.start(*words, **env) as process:
            try:
                output = process.communicate(timeout=280)
            finally:
                process.kill()
        return subprocess.CompletedProcess(words, process.returncode, *output)

    def script(self, code):
        return self.write("script.py", _PRELUDE + textwrap.dedent(code))

    def __call__(self, code, **env):
        """Run code that holds assertions, and return what it printed."""
        done = self.python(self.script(code), **env)
        assert done.returncode == 0, done.stderr
        return done.stdout
