import os
import stat

import filelock
import pytest

from jaxrig._config.caching import compile_cache
from jaxrig._config.caching.files import CacheFiles
from jaxrig._config.caching.setting import MAX_BYTES

COMPILE = """
        import jax, jax.numpy as jnp
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        def compute():
            assert jax.jit(lambda x: x * 2)(3.0) + jax.jit(lambda x: x * 5)(1.0) == 11
            return sum(hits)
"""
CACHE_ALL = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def test_flags_merge_and_take_effect(fresh):
    fresh(
        """
        import jax
        found = jaxrig.configure(cpu_devices=3, xla_flags={"--xla-dump-to": "a b", "xla_cpu_enable_fast_math": False})
        jax.jit(lambda x: x + 1)(1)
        assert any(name.endswith(".hlo.pb") for name in os.listdir("a b"))
        assert found.xla_flags == {"xla_dump_hlo_as_proto": "true", "xla_cpu_enable_fast_math": "false", "xla_dump_to": '"a b"'}
        assert found.source("xla_flags") == "argument and XLA_FLAGS"
        assert "device_count=3" in os.environ["XLA_FLAGS"] and "=7" not in os.environ["XLA_FLAGS"]
        assert jaxrig.configure() == found
        jaxrig.require(xla_flags="--xla_dump_hlo_as_proto --xla_force_host_platform_device_count=3")
        with raises("xla_dump_to", "new process"):
            jaxrig.configure(xla_flags={})
        with raises("xla_cpu_enable_fast_min_max", "new process"):
            jaxrig.configure(xla_flags="--xla_cpu_enable_fast_min_max", restart=True)
    """,
        XLA_FLAGS="--xla_dump_hlo_as_proto  --xla_cpu_enable_fast_math=true --xla_force_host_platform_device_count=7",
    )


def test_flags_that_jax_runs_with_are_kept(fresh):
    fresh(
        """
        import jax
        assert jaxrig.map(abs, [-1])[0] == 1
    """,
        XLA_FLAGS="--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
    )
    fresh(
        """
        import jax
        found = jaxrig.configure(cpu_devices=3, xla_flags={"xla_disable_hlo_passes": "cse"})
        assert found.xla_flags["xla_disable_hlo_passes"] == "algsimp,fusion,cse"
        assert jax.device_count() == 3 and jaxrig.configure() == found
        assert os.environ["XLA_FLAGS"].count("--xla_fuel") == 2
        jaxrig.require(xla_flags="--xla_disable_hlo_passes=cse")
        with raises("xla_disable_hlo_passes"):
            jaxrig.require(xla_flags="--xla_disable_hlo_passes=dce")
    """,
        XLA_FLAGS="--xla_disable_hlo_passes=algsimp --xla_fuel=a=1 --xla_fuel=b=1 --xla_disable_hlo_passes=fusion stray",
    )


def test_a_refused_flag_is_an_error_and_the_verdict_is_remembered(fresh):
    code = """
        with raises("XLA_FLAGS", "Unknown flag", "xla_nonesuch"):
            jaxrig.configure()
        del os.environ["XLA_FLAGS"]
        with raises("from argument", "xla_cpu_enable_fast_math"):
            jaxrig.configure(xla_flags={"xla_cpu_enable_fast_math": "perhaps"})
        jaxrig.configure(xla_flags={"xla_cpu_enable_fast_math": False})
    """
    fresh(code, XLA_FLAGS="--xla_nonesuch=1")
    fresh("\n        import subprocess; subprocess.run = None" + code, XLA_FLAGS="--xla_nonesuch=1")


def test_the_cache_serves_a_second_process_and_heals(fresh):
    first = COMPILE + "        jaxrig.configure(cache_dir='kept')\n"
    fresh(first + "        assert compute() == 0", **CACHE_ALL)
    [folder] = compile_cache.folders_under(fresh.folder / "kept")
    assert os.name != "posix" or stat.S_IMODE(folder.stat().st_mode) == 0o700
    entries = list(folder.glob("*-cache"))
    assert len(entries) >= 2
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:50])
    fresh(first + "        with warns_once('damaged'): assert compute() == 0", **CACHE_ALL)
    fresh(first + f"        assert compute() == {len(entries)}", **CACHE_ALL)


def test_a_hit_takes_no_lock_and_prints_nothing(fresh):
    start = COMPILE + "        jaxrig.configure(cache_dir='kept')\n"
    fresh(start + "        compute()", **CACHE_ALL)
    [folder] = compile_cache.folders_under(fresh.folder / "kept")
    with filelock.FileLock(folder / ".lockfile"):  # JAX's
        done = fresh.python(fresh.script(start + "        assert compute() >= 2"), **CACHE_ALL)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_least_recently_used_go_first_whatever_a_kill_has_left(tmp_path):
    files = CacheFiles(tmp_path, max_bytes=1000)
    for age, name in enumerate(["used-cache", "timeless-cache", ".jaxrig-killed.tmp"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (age, age))
    for i in range(20):
        assert files.read("used") == bytes(100)
        files.write(f"new{i}", bytes([i]) * 100)
        os.utime(tmp_path / f"new{i}-cache", (10 + i, 10 + i))
    kept = {f"new{i}-{kind}" for i in range(13, 20) for kind in ("cache", "atime")}
    assert {path.name for path in tmp_path.iterdir()} == kept | {"used-cache"}
    files.write("too large", bytes(1001))
    assert (files.read("too large"), files.read("new19")) == (None, bytes([19]) * 100)


def test_a_child_that_knows_only_jax_shares_the_cache(fresh):
    fresh.write(
        "child.py", COMPILE + "        assert compute() >= 2\n        jax.jit(jnp.tanh)(1.0)"
    )
    fresh(
        COMPILE
        + """
        import subprocess
        jaxrig.configure(cache_dir="kept")
        compute()
        subprocess.run([sys.executable, "-W", "error", "child.py"], check=True)
    """,
        **CACHE_ALL,
    )


def test_an_unusable_cache_costs_one_warning(fresh):
    fresh.write("file", "")
    fresh(
        COMPILE
        + """
        import shutil
        with warns_once("file", "cannot be used"):
            assert jaxrig.configure(cache_dir="file").cache_dir == "off"
            jaxrig.configure()
            compute()
        jaxrig.configure(cache_dir="vanishes")
        shutil.rmtree("vanishes")
        open("vanishes", "w").close()
        with warns_once("vanishes", "cannot be used"):
            compute()
    """,
        **CACHE_ALL,
    )


def test_the_cache_is_capped_and_can_move_or_be_turned_off(fresh):
    fresh(
        COMPILE
        + f"""
        import glob
        def programs(root):
            return len(glob.glob(root + "/*/*-cache"))
        for root in ("first", "second"):
            jaxrig.configure(cache_dir=root)
            compute()
            assert programs(root) >= 2
        assert jax.config.jax_compilation_cache_max_size == {MAX_BYTES}
        before = programs("second")
        assert jaxrig.configure(cache_dir="off").cache_dir == "off"
        jax.jit(jnp.tanh)(1.0)
        assert programs("second") == before
    """,
        **CACHE_ALL,
    )


def test_each_processor_has_its_own_folder(monkeypatch):
    here = compile_cache.folder_name()
    monkeypatch.setattr(compile_cache.cpu, "features", lambda: {"sse2"})
    assert compile_cache.folder_name.__wrapped__() != here


@pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
def test_the_folder_is_private(tmp_path, monkeypatch):
    compile_cache.prepare_folder(tmp_path).chmod(0o777)
    assert stat.S_IMODE(compile_cache.prepare_folder(tmp_path).stat().st_mode) == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        compile_cache.prepare_folder(tmp_path)
