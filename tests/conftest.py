import atexit
import compileall
import gc
import importlib.util
import os
import sys

import hypothesis
import jax
import pytest
from fresh_site import shared_programs
from jax._src import compiler

import jaxrig
from jaxrig._config.caching import compile_cache
from jaxrig._hardware import devices
from jaxrig._parallel import options

from helpers import SHARED, FreshPython, clean_environment

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


MISSING = [
    name
    for name in ("triton", "jax_triton", "jax_cuda13_plugin")
    if not importlib.util.find_spec(name)
]
if MISSING and os.environ.get("REQUIRE_TRITON") == "1":
    raise pytest.UsageError(f"REQUIRE_TRITON=1, but tests would skip for want of {MISSING}.")


# These check statistics and prose, in calls whose use of JAX the other tests cover.
PORTABLE = (
    "calibration/",
    "fitting/inference/test_intervals_and_bands.py",
    "fitting/inference/test_degenerate_fits.py",
    "fitting/inputs/test_containers.py",
    "fitting/models/test_black_boxes.py::test_nist",
    "fitting/solver/test_convergence.py",
    "fitting/scipy_compat/test_curve_fit.py",
    "fitting/likelihoods/test_likelihoods.py",
    "fitting/inputs/test_order.py",
    "fitting/display/test_reports.py",
    "fitting/inference/test_sandwich.py",
    "fitting/test_multistart.py",
    "fitting/solver/test_statuses.py",
    "fitting/inputs/test_units.py",
    "fitting/test_warnings.py",
    "inputs/test_containers_and_calls.py",
    "inputs/test_edits.py",
    "inputs/test_units.py",
    "sampling/nuts/test_nuts.py::test_a_million_draws",
    "sampling/nuts/test_warmup.py::test_a_hard_posterior",
)


# These check what XLA's optimised code computes, to the last bit or in its edge cases. The other
# tests' programs are short-lived, so XLA compiles them as it does a small fit's, in half the time.
OPTIMISED = (
    "compile/xla/",
    "compile/test_lowerings.py",
    "fitting/solver/test_linear.py",
    "fitting/solver/test_nist.py",
    "fitting/test_compiling.py",
    "parallel/host/test_long_runs.py",
    "parallel/traced/test_sums.py::test_deterministic",
    "support/test_interrupts.py",
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a GPU, with the tests marked gpu")
    parser.addoption(
        "--as-gpu", action="store_true", help="run on one CPU device, planned for as a GPU is"
    )


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One more than the cores for the slow tests, since those of clusters spend long asleep."""
    return (yield) + ("slow" not in config.getoption("markexpr"))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    on_gpu = config.getoption("gpu")
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(PORTABLE):
            item.add_marker(pytest.mark.portable)
        if "fresh" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.fresh)
        if "with_triton" in item.fixturenames:
            item.add_marker(pytest.mark.triton)
        if item.get_closest_marker("gpu") and not on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, and --gpu"))
        if item.get_closest_marker("cpu") and (on_gpu or config.getoption("as_gpu")):
            item.add_marker(pytest.mark.skip(reason="needs the suite's four CPU devices"))


def programs_folder(config):
    """Where compiled programs are shared. `--cache-clear` empties it."""
    return config.cache.mkdir(compile_cache.folder_name()) if hasattr(config, "cache") else None


def pytest_sessionstart(session):
    for variable in os.environ.keys() - clean_environment().keys():
        del os.environ[variable]
    programs = programs_folder(session.config)
    if not hasattr(session.config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, each fresh process would compile the package again.
        compileall.compile_dir(jaxrig.__path__[0], quiet=2)
        if programs:
            shared_programs.trim(programs)
    if session.config.getoption("numprocesses", None):
        # XLA compiles on new threads, and glibc would keep a compilation's memory in 16 arenas.
        os.environ["MALLOC_ARENA_MAX"] = "2"
        # By default glibc returns freed memory at once, and each new page then costs a fault.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**25)
        os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**28)
        return  # the workers would inherit the settings, and they make their own
    gc.set_threshold(50_000)  # tracing makes many objects, and little garbage
    if programs:
        shared_programs.install(compiler, programs)
    platform = "gpu" if session.config.getoption("gpu") else "cpu"
    as_gpu = session.config.getoption("as_gpu")
    jaxrig.configure(platform=platform, cpu_devices=1 if as_gpu else 4, cache_dir="off")
    if as_gpu:
        devices.is_accelerator = lambda device: True


@pytest.fixture(autouse=True, scope="session")
def at_most_the_devices_there_are():
    """Tests ask for up to four devices. On one GPU they get that one, and check the same values."""
    parse, count = options._as_devices, jax.local_device_count()
    with pytest.MonkeyPatch.context() as patch:
        too_many = range(count + 1, 5)
        patch.setattr(
            options,
            "_as_devices",
            lambda n: parse(count if type(n) is int and n in too_many else n),
        )
        yield


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_are_frozen():
    """JAX's caches grow to millions of objects, and each full collection would visit them all."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    # Or jaxlib would report them as leaks. Waiting spares them pytest's last five collections.
    atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def optimisation(request, monkeypatch):
    if not request.node.nodeid.removeprefix("tests/").startswith(OPTIMISED):
        monkeypatch.setenv("SKIP_OPTIMISATION", "1")


@pytest.fixture(scope="session")
def problems():
    if not (SHARED / "problems.py").exists():
        pytest.skip("../shared is not there")
    spec = importlib.util.spec_from_file_location("problems", SHARED / "problems.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        spec.loader.exec_module(module)
    return module


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one with each program that XLA compiles, and each native kernel."""
    from jaxrig._compile.llvm import machine

    seen, load = [], machine.load
    monkeypatch.setattr(
        machine,
        "load",
        lambda text, name, *rest: (
            seen.extend([name] * (name == "kernel")) or load(text, name, *rest)
        ),
    )

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(params=["shard_map", "pmap", "queue"])
def backend(request):
    return request.param


@pytest.fixture
def with_triton(monkeypatch, tmp_path):
    if {"triton", "jax_triton"} & set(MISSING):
        pytest.skip("needs the triton extra")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))


@pytest.fixture
def with_plugin(with_triton):
    if MISSING:
        pytest.skip("needs jax-cuda13-plugin")


@pytest.fixture
def fresh(tmp_path, request):
    python, programs = FreshPython(tmp_path), programs_folder(request.config)
    if programs and request.node.get_closest_marker("shares_programs"):
        python.env["SHARED_PROGRAMS"] = str(programs)
    return python
