"""jaxrig as a stranger gets it: in a clean environment, outside the checkout."""

import json
import re
import subprocess
import sys
import venv

import pytest

from helpers import ROOT, clean_environment


class Environment:
    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder = folder

    def __call__(self, program, *words):
        env = clean_environment() | {"XDG_CACHE_HOME": str(self.folder / "cache")}
        env.pop("PYTHONPATH", None)
        command = [self.folder / "bin" / program, *words]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def check(self):
        example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
        assert re.search(r"^life: \d", self("python", "-c", example), re.M)
        assert "replicates" in self("jaxrig", "demo")
        assert json.loads(self("python", "-m", "jaxrig", "doctor", "--json"))["devices"]
        assert str(self.folder) in self("python", "-c", "import jaxrig; print(jaxrig.__file__)")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT]
    subprocess.run(command, check=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("from-wheel"))
    environment("pip", "install", wheel)
    return environment


def test_from_a_wheel(installed):
    installed.check()


def test_from_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    environment = Environment(tmp_path)
    environment("pip", "install", f"git+{ROOT.as_uri()}")
    environment.check()


def test_editors_see_the_lazy_names_and_the_keywords(installed):
    script = installed.folder / "script.py"
    script.write_text(
        "import jaxrig\n"
        "reveal_type(jaxrig.configure(cpu_devices=2).x64)\n"
        "reveal_type(jaxrig.find_nan(abs))\n"
        "jaxrig.configure(cpu_device=2)\n"
        "jaxrig.override(x64='yes')\n"
        "jaxrig.mapp\n"
    )
    command = [sys.executable, "-m", "mypy", "--python-executable", "bin/python", script.name]
    lines = subprocess.run(command, cwd=installed.folder, capture_output=True, text=True).stdout
    expected = [
        'bool"',
        "NanReport | None",
        'mean "cpu_devices"',
        'expected "bool"',
        'attribute "mapp"',
    ]
    assert all(text in lines for text in expected), lines
    assert "Found 3 errors" in lines


USES = {
    "plot": "jaxrig.fit(lambda p, x: p * x, [1, 2, 3], [1, 2, 4], [1.0]).plot()",
    "arviz": "jaxrig.sample(lambda: numpyro.sample('x', Normal()), key=0, chains=1).to_arviz()",
    "triton": "jaxrig.configure(kernels='interpret'); jaxrig.kernels.cstat([1.0], [2])",
}


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_gives_the_command_and_then_works(installed, wheel, extra):
    if extra == "triton" and sys.version_info < (3, 12):
        pytest.skip("jax-triton needs Python 3.12")
    code = f"import jaxrig, numpyro; from numpyro.distributions import Normal; {USES[extra]}"
    with pytest.raises(AssertionError, match="pip install"):
        installed("python", "-c", code)
    installed("pip", "install", f"{wheel}[{extra}]")
    installed("python", "-c", code)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("extra", "version"), [("cuda", 13), ("cuda12", 12)])
def test_the_cuda_extras_resolve(installed, wheel, extra, version):
    """It is gigabytes, of no use without a GPU."""
    assert f"jax-cuda{version}-plugin" in installed(
        "pip", "install", "--dry-run", f"{wheel}[{extra}]"
    ).replace("_", "-")
