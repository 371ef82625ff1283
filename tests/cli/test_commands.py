import json
import re
import signal
import sys

import pytest

from jaxrig._cli import doctor, setting_flags
from jaxrig._config.caching import compile_cache


@pytest.mark.shares_programs
def test_demo(fresh):
    done = fresh.python("-m", "jaxrig", "demo")
    assert done.returncode == 0, done.stderr
    for name, truth in {"age": -0.7, "dose": 1.2, "intercept": -0.5}.items():
        rows = re.findall(rf"^{name} +(\S+) +(\S+)", done.stdout, re.M)
        (estimate, error), (same, bootstrap_error) = (map(float, row) for row in rows)
        assert abs(estimate - truth) < 3 * error < 0.5
        assert same == estimate
        assert abs(bootstrap_error / error - 1) < 0.15
    assert "4,000 replicates (pairs), of which 0 failed" in done.stdout
    low, high = map(float, re.search(r"odds by (\S+) to (\S+),", done.stdout).groups())
    assert low < 3.32 < high


def test_run_keeps_arguments_and_exit_code(fresh):
    fresh.write("my dir/beside.py", "")
    script = fresh.write(
        "my dir/a $(b).py",
        """
        import sys, beside, jax
        print(__name__, sys.argv[1:], jax.numpy.ones(1).dtype, len(jax.devices()), jax.config.jax_debug_nans)
        import jaxrig
        print(jaxrig.settings().source("cpu_devices"))
        sys.exit(7)
    """,
    )
    flags = ["--platform=cpu", "--cpu_devices", "3", "--debug-nans"]
    done = fresh.python("-m", "jaxrig", "run", *flags, script, "--x64", "0", "--", "-h", "a b; c")
    assert (
        done.stdout == "__main__ ['--x64', '0', '--', '-h', 'a b; c'] float64 3 True\ninherited\n"
    )
    assert done.returncode == 7


@pytest.mark.parametrize(("flags", "prefix"), [([], ""), (["--processes", "1"], "[0] ")])
def test_run_takes_a_module(fresh, flags, prefix):
    fresh.write(
        "tool/__main__.py",
        """
        import sys, jax
        print(__name__, __package__, sys.argv[1:], jax.config.jax_debug_nans)
        sys.exit(7)
    """,
    )
    words = ["--platform=cpu", *flags, "--debug-nans", "-m", "tool", "-m", "slow", "--", "-h"]
    done = fresh.python("-m", "jaxrig", "run", *words)
    assert done.stdout == prefix + "__main__ tool ['-m', 'slow', '--', '-h'] True\n"
    assert done.returncode == 7


def test_run_lets_a_script_beat_the_defaults(fresh):
    script = fresh.write(
        "own.py",
        """
        import jax, numpyro
        numpyro.set_host_device_count(5)
        print(len(jax.devices("cpu")))
    """,
    )
    assert fresh.python("-m", "jaxrig", "run", script).stdout == "5\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_run_keeps_signals(fresh):
    script = fresh.write("waits.py", "import time; print('up', flush=True); time.sleep(100)")
    with fresh.start("-m", "jaxrig", "run", script) as process:
        assert process.stdout.readline() == "up\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cpu-device", "2", "a.py"], "Did you mean 'cpu_devices'"),
        (["--cores", "many", "a.py"], "cores='many'"),
        (["b.py"], "no script 'b.py'"),
        ([], "name the script"),
        (["-m"], "-m module"),
    ],
)
def test_run_with_bad_input(fresh, words, message):
    fresh.write("a.py", "print('ran')")
    done = fresh.python("-m", "jaxrig", "run", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_flags_as_typed():
    words = "--x64 off --no-progress --xla-flags --xla_a=1 --eager run.py --eager".split()  # noqa: SIM905
    expected = ["--x64=off", "--progress=off", "--xla-flags=--xla_a=1", "--eager=on"]
    assert setting_flags.normalise(words) == [*expected, "run.py", "--eager"]


def test_doctor(fresh):
    done = fresh.python(
        "-m", "jaxrig", "doctor", "--json", JAXRIG_CPU_DEVICES="3", JAX_PLATFORMS="cpu"
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"]) == (0, [])
    assert [device["fp64"] for device in report["devices"]] == [True] * 3
    assert report["settings"]["cpu_devices"] == {"value": 3, "source": "JAXRIG_CPU_DEVICES"}
    assert report["versions"]["jaxlib"][0].isdigit()


def test_doctor_names_every_problem(fresh):
    done = fresh.python("-m", "jaxrig", "doctor", JAXRIG_PLATFORM="nonesuch", JAXRIG_CHECKOUT="1")
    assert done.returncode == 1
    assert "Problem: platform='nonesuch' (from JAXRIG_PLATFORM)" in done.stdout
    assert "Problem: The variable JAXRIG_CHECKOUT" in done.stdout


def test_doctor_gives_the_version_that_is_imported(tmp_path, monkeypatch):
    """An earlier folder on the path shadows a later one, and an interrupted pip leaves litter."""
    for folder, name, version in [("b", "jax_extra", 1), ("a", "jax_extra", 2), ("a", "scipy", 99)]:
        (info := tmp_path / folder / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / folder)
    found = doctor.versions()
    assert (found["jax-extra"], found["scipy"]) == ("2", "99")
    (tmp_path / "a" / "empty-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "a")
    assert doctor.versions() == found


def test_doctor_works_when_jax_is_broken(fresh):
    fresh.write("site/jaxlib/__init__.py", "raise ImportError('undefined symbol')")
    done = fresh.python("-m", "jaxrig", "doctor")
    assert done.returncode == 1
    assert re.search(r"x64 +True", done.stdout)
    assert re.search(r"undefined symbol.*pip install", done.stdout, re.S)


def test_cache_commands_touch_only_the_cache(fresh):
    (compile_cache.prepare_folder(fresh.folder) / "a-cache").write_bytes(bytes(200_000))
    mine = fresh.write("jaxlib-notes/results.csv", "mine")

    def command(action):
        return fresh.python("-m", "jaxrig", "cache", action, JAXRIG_CACHE_DIR=".").stdout

    assert re.search(r"jaxlib-\S+ +1 +0.2 MB", command("info"))
    assert "Removed 1 compiled program." in command("clear")
    assert "empty" in command("info")
    assert mine.read_text() == "mine"


def test_the_magic(fresh):
    fresh("""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "jaxrig")
        found = shell.run_line_magic("jaxrig", "cpu_devices=3, --debug-nans --x64 off restart=True  # why")
        assert (found.cpu_devices, found.debug_nans, found.x64) == (3, True, False)
        assert shell.run_line_magic("jaxrig", "") == found
        with raises("name=value"):
            shell.run_line_magic("jaxrig", "x64")
    """)
