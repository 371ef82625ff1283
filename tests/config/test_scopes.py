"""`override`, `prefer`, `require` and `jaxrig.compat`."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig import compat
from jaxrig._parallel.host import buffers


def test_override_nests_and_restores():
    before = jaxrig.settings()
    with jaxrig.override(x64="off", progress=True):
        with pytest.raises(ZeroDivisionError), jaxrig.override(x64=True, log_level="debug"):  # noqa: PT012
            assert (jnp.ones(1).dtype, jaxrig.settings().progress) == ("float64", True)
            assert logging.getLogger("jaxrig").level == logging.DEBUG
            raise ZeroDivisionError
        assert (jnp.ones(1).dtype, jaxrig.settings().source("x64")) == ("float32", "override")
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(jaxrig.settings).result() == before
    assert jaxrig.settings() == before
    assert logging.getLogger("jaxrig").level == logging.NOTSET


def test_override_as_a_decorator():
    @jaxrig.override(matmul_precision="default")
    def precisions(depth):
        return [jaxrig.settings().matmul_precision, *(precisions(depth - 1) if depth else [])]

    assert precisions(1) == ["default"] * 2
    assert jaxrig.settings().matmul_precision == "highest"


def test_override_reaches_workers(monkeypatch):
    seen, both, put = [], threading.Barrier(2, timeout=60), buffers.HostResults.put

    def spy(*arguments):
        seen.append((jax.config.jax_enable_x64, jaxrig.settings().deterministic))
        both.wait()
        put(*arguments)

    monkeypatch.setattr(buffers.HostResults, "put", spy)
    with jaxrig.override(x64=False, deterministic=True):
        found = jaxrig.map(jnp.negative, np.ones(2), backend="queue", devices=2)
    assert seen == [(False, True)] * 2
    np.testing.assert_array_equal(found, np.float32([-1, -1]), strict=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cpu_devices": 2}, r"cpu_devices is a start-up setting.*configure\(cpu_devices=2\)"),
        ({"cache_dir": "off"}, "cache_dir is the whole process's"),
        ({"matmul_precision": "F32_NONE"}, "matmul_precision='F32_NONE'"),
    ],
)
def test_what_override_refuses(given, message):
    with pytest.raises(jaxrig.ConfigError, match=message), jaxrig.override(**given):
        pass


def test_require():
    jaxrig.require(x64=True, platform="cpu", cpu_devices=4, cores="auto", xla_flags={})
    message = r"requires x64=False, platform='gpu', but has x64=True \(default\).*configure\(x64"
    with pytest.raises(jaxrig.ConfigError, match=message):
        jaxrig.require(x64=False, platform="gpu", eager=False)


def test_prefer_sets_only_what_is_open(fresh):
    fresh(
        """
        import jax
        with raises("x64=True"):
            jaxrig.require(x64=True)
        jaxrig.prefer(x64=True, cpu_devices=3, debug_nans=True, platform="nonesuch")
        jaxrig.prefer(cpu_devices=5)
        jaxrig.require(x64=True, cpu_devices=3)
        assert not is_running() and not jax.config.jax_debug_nans
        assert jax.config.jax_default_matmul_precision is jax.config.jax_compilation_cache_dir is None
        assert jax.numpy.ones(1).dtype == "float64" and len(jax.devices("cpu")) == 3
        jaxrig.prefer(cores=1, xla_flags={"xla_cpu_enable_fast_math": False}, debug_infs=True)
        found = jaxrig.configure()
        assert found.source("cores").startswith("default") and not found.xla_flags
        assert (found.debug_infs, found.source("debug_infs")) == (True, "prefer")
    """,
        JAXRIG_DEBUG_NANS="0",
    )


def test_prefer_never_takes_float64_away():
    jaxrig.prefer(x64=False, cpu_devices=2)
    assert (jaxrig.settings().x64, len(jax.devices())) == (True, 4)


def test_compat_changes_one_setting_and_starts_nothing(fresh):
    fresh(
        """
        import jax
        from jaxrig import compat

        def changed(call, *args):
            before = jaxrig.settings().to_dict()
            call(*args)
            return {k: v for k, v in jaxrig.settings().to_dict().items() if v != before[k]}

        assert changed(compat.jax_enable_x64, True) == {"x64": True}
        assert changed(compat.jax_debug_nans, True) == {"debug_nans": True}
        assert changed(compat.set_jax_platform) == {"platform": "cpu"}
        assert changed(compat.set_cpu_cores, 2) == {"cpu_devices": 2}
        with warns_once("n=99", "3 cores"):
            assert changed(compat.set_cpu_cores, 99) == {"cpu_devices": 3}
        os.environ["JAX_PLATFORM_NAME"] = "nonesuch"
        with raises("nonesuch"):
            compat.set_jax_platform(None)
        assert not is_running()
        assert compat.get_parallel_number(None) == len(jax.devices()) == 3
        compat.set_cpu_cores(2)
        assert len(jax.devices()) == jaxrig.configure().cpu_devices == 2
    """,
        JAXRIG_CORES="3",
    )


LIBRARY = """
    from jaxrig.compat import jax_enable_x64, set_cpu_cores, set_jax_platform
    set_jax_platform("cpu")
    jax_enable_x64(True)
    set_cpu_cores(1)
    set_cpu_cores(4)
"""


@pytest.mark.parametrize(
    ("before", "after", "env", "found"),
    [
        ("", "", {}, "True 3"),
        ("", "jaxrig.configure(x64=False, cpu_devices=2)", {}, "False 2"),
        ("jaxrig.configure(x64=False, cpu_devices=2)", "", {}, "False 2"),
        ("jaxrig.configure(cores=5)", "", {}, "True 5"),
        ("", "", {"JAX_ENABLE_X64": "0", "JAXRIG_CPU_DEVICES": "2"}, "False 2"),
        ("", "", {"JAXRIG_X64": "1"}, "True 3"),
        ("kept = jax.device_put(1, jax.devices()[0])", "", {}, "True 1"),
    ],
)
def test_compat_at_an_import_gives_way_to_the_user(fresh, before, after, env, found):
    fresh.write("site/library.py", LIBRARY)
    code = f"import jax\n{before}\nimport library\n{after}\nprint(jax.config.jax_enable_x64, jax.device_count())"
    assert fresh(code, JAXRIG_CORES="3", **env).strip() == found


def test_compat_never_clamps_to_zero(fresh):
    fresh(
        """
        with warns_once("n=4"):
            jaxrig.compat.set_cpu_cores(4)
        assert jaxrig.compat.get_parallel_number(None) == 1
    """,
        NSLOTS="1",
        JAX_PLATFORMS="cpu",
    )


def test_get_parallel_number():
    assert [compat.get_parallel_number(n) for n in (None, 1, np.int64(4), 2.5)] == [4, 1, 4, 2]
    with pytest.warns(jaxrig.JaxrigWarning, match="n=9 is more than the 4 devices") as caught:
        assert compat.get_parallel_number(9) == 4
    assert caught[0].filename == __file__
    for call in (compat.get_parallel_number, compat.set_cpu_cores):
        for n in (0, -2):
            with pytest.raises(ValueError, match="at least 1"):
                call(n)
        with pytest.raises(TypeError, match="a number of"):
            call("many")
