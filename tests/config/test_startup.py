"""Start-up settings, restarts and failures, each in a fresh process."""

import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_importing_changes_nothing(fresh):
    fresh("""
        assert "jax" not in sys.modules and "numpy" not in sys.modules
        jaxrig.env.JAXRIG_X64
        assert "jax" not in sys.modules
        import importlib.util, pkgutil, jax
        before = dict(os.environ), dict(jax.config.values)
        for module in pkgutil.walk_packages(jaxrig.__path__, "jaxrig."):
            lacks_triton = "._triton." in module.name and not importlib.util.find_spec("triton")
            if module.name != "jaxrig.__main__" and not lacks_triton:
                importlib.import_module(module.name)
        assert all(getattr(jaxrig, name) for name in jaxrig.__all__)
        assert jaxrig.settings().x64 is False
        assert jaxrig.settings().source("x64") == "JAX, not configured"
        assert not is_running()
        assert (dict(os.environ), dict(jax.config.values)) == before
    """)


def test_the_defaults_take_effect(fresh):
    fresh("""
        found = jaxrig.configure()
        import jax, jax.numpy as jnp
        assert jnp.ones(1).dtype == "float64" and found.x64 is True
        assert len(jax.devices("cpu")) == found.cpu_devices == min(found.cores, 64)
        assert "HIGHEST" in str(jax.make_jaxpr(jnp.dot)(jnp.ones(2), jnp.ones(2)))
        assert jax.config.jax_compilation_cache_dir.startswith(found.cache_dir)
        assert all(found.source(name).startswith("default") for name in found.to_dict())
        assert jaxrig.configure() == found == jaxrig.settings()
    """)


def test_arguments_take_effect_and_are_kept(fresh):
    fresh("""
        jaxrig.configure(x64=False, platform="cpu", cpu_devices=5, debug_nans=True, debug_infs=True)
        found = jaxrig.configure(eager=True)
        import jax, jax.numpy as jnp
        assert jnp.ones(1).dtype == "float32" and len(jax.devices()) == 5
        assert jax.jit(float)(2) == 2
        for bad in (0.0, -1.0):
            with raises(kind=FloatingPointError):
                jnp.log(bad)
        assert (found.cpu_devices, found.source("cpu_devices")) == (5, "argument")
    """)


def test_a_running_jax_is_restarted_when_that_is_safe(fresh):
    fresh("""
        import jax, jax.numpy as jnp, numpy as np
        old = jnp.arange(3)
        double = lambda x: x * 2 + old.sum()
        for count in (3, 2, 4):
            assert jaxrig.configure(cpu_devices=count).cpu_devices == len(jax.devices()) == count
            for backend in ("queue", "shard_map", "pmap"):
                found = jaxrig.map(double, np.arange(5), backend=backend, devices=count)
                assert np.array_equal(found + old[0], [3, 5, 7, 9, 11])
        client = jax.devices()[0].client
        jaxrig.configure(cpu_devices=4)
        assert jax.devices()[0].client is client
    """)


def test_tied_arrays_prevent_a_restart(fresh):
    fresh(
        """
        import jax, numpy as np
        tied = [jax.device_put(np.arange(3), jax.devices()[0]) for _ in range(2)]
        with warns_once("default", "cpu_devices=3", "2 live arrays"):
            found = jaxrig.configure()
        assert (found.cpu_devices, found.source("cpu_devices")) == (1, "JAX, already running")
        with raises("cpu_devices=8", "cpu_devices=1", "2 live arrays", "restart=True"):
            jaxrig.configure(cpu_devices=8)
        assert tied[0].sum() == 3
        assert jaxrig.configure(cpu_devices=8, restart=True).cpu_devices == 8
        with raises("restart=False"):
            jaxrig.configure(cpu_devices=2, restart=False)
        with jax.set_mesh(jax.make_mesh((8,), ("x",))), raises("mesh"):
            jaxrig.configure(cpu_devices=2)
    """,
        JAXRIG_CORES="3",
        PJRT_NPROC="3",
    )


def test_a_cluster_prevents_a_restart(fresh):
    fresh("""
        import jax, socket
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            address = "127.0.0.1:%d" % spare.getsockname()[1]
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        jax.devices()
        with raises("cpu_devices=3", "cluster"):
            jaxrig.configure(cpu_devices=3)
    """)


def test_turning_x64_on_late_warns(fresh):
    fresh("""
        import jax.numpy as jnp
        early = [jnp.ones(3), jnp.zeros(3), jnp.ones((2, 5)), jnp.arange(7)]
        with warns_once("3 float32 arrays", "2 x (3,)", "(2, 5)"):
            jaxrig.configure(cpu_devices=3)
        jaxrig.configure()
    """)


@pytest.mark.parametrize("before", ["", "jaxrig.configure(x64=False, cpu_devices=2)"])
def test_a_failure_leaves_everything_as_it_was(fresh, before):
    fresh(f"""
        import jax, logging, threadpoolctl
        {before}
        def snapshot():
            logger = logging.getLogger("jaxrig")
            return (
                dict(os.environ), dict(jax.config.values), repr(jaxrig.settings()),
                is_running() and jax.devices(), logger.level, list(logger.handlers),
                [library["num_threads"] for library in threadpoolctl.threadpool_info()],
            )
        was = snapshot()
        changes = dict(x64=True, cpu_devices=3, cores=1, debug_nans=True, cache_dir="elsewhere",
                       log_level="error", log_dir="logs", gpu_memory=0.5)
        for fault in (dict(platform="nonesuch"), dict(matmul_precision="F32_X"),
                      dict(xla_flags="--xla_nonesuch"), dict(progress="often")):
            with raises():
                jaxrig.configure(**changes, **fault)
            assert snapshot() == was, fault
        with jax.enable_x64(False), raises("x64=True", "did not take effect"):
            jaxrig.configure(**changes)
        assert snapshot() == was
        assert jaxrig.configure(**changes).cpu_devices == len(jax.devices()) == 3
    """)


@linux_only
@pytest.mark.parametrize("env", [{"JAXRIG_CORES": "1"}, {"SLURM_CPUS_PER_TASK": "1"}])
def test_the_budget_bounds_xla_and_blas(fresh, env):
    fresh(
        """
        import pathlib, threadpoolctl
        assert jaxrig.configure().cpu_devices == 1
        import jax.numpy as jnp
        jnp.linalg.cholesky(jnp.eye(3)).block_until_ready()
        names = [task.read_text() for task in pathlib.Path("/proc/self/task").glob("*/comm")]
        assert sum("XLAEigen" in name for name in names) == 1, names
        assert {library["num_threads"] for library in threadpoolctl.threadpool_info()} == {1}
        assert jaxrig.configure(cpu_devices=3).cpu_devices == 3
    """,
        **env,
    )


def test_the_default_count_is_capped_on_a_large_node(fresh):
    fresh("""
        found = jaxrig.configure(cores=256)
        assert (found.cores, found.cpu_devices) == (256, 64)
    """)


def test_gpu_memory_reaches_the_plugins_options(fresh):
    fresh(
        """
        from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
        assert jaxrig.configure().gpu_memory == 0.3 == options()["memory_fraction"]
        assert jaxrig.configure(gpu_memory="50%").gpu_memory == 0.5 == options()["memory_fraction"]
        assert options()["preallocate"] is True
        assert jaxrig.configure(gpu_memory="grow").gpu_memory == "grow"
        assert options()["preallocate"] is False
    """,
        XLA_PYTHON_CLIENT_MEM_FRACTION=".3",
        JAXRIG_PLATFORM="cpu",  # a GPU that has started would refuse the changes
    )


def test_children_inherit(fresh):
    fresh("""
        import multiprocessing, subprocess

        def in_child():
            import jax
            unaware = jax.numpy.ones(1).dtype.name, len(jax.devices()), jax.config.jax_debug_nans
            found = jaxrig.configure()
            return unaware, found.progress, found.source("cpu_devices"), found.source("x64")

        if __name__ == "__main__":
            jaxrig.configure(cpu_devices=3, debug_nans=True, progress=False)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(in_child) == (("float64", 3, True), False, "inherited", "default")
    """)


def test_an_exported_default_is_not_the_users_choice(fresh):
    fresh.write("other/jaxrig.toml", 'x64 = false\ncpu_devices = 5\ncache_dir = "off"')
    fresh("""
        import subprocess
        parent = jaxrig.configure()
        os.environ["XLA_FLAGS"] += " --xla_cpu_enable_fast_math=false"
        code = "import jax, jaxrig; s = jaxrig.configure(); print(s.x64, s.cpu_devices, s.cache_dir, s.source('matmul_precision'), s.source('cores')[:7], *s.xla_flags)"
        printed = subprocess.check_output([sys.executable, "-c", code], cwd="other", text=True)
        assert printed == "False 5 off default default xla_cpu_enable_fast_math\\n", printed
    """)


def test_logging(fresh):
    script = fresh.script("""
        jaxrig.configure(log_level="INFO", log_dir="logs")
        jaxrig.configure()
        print(os.getpid())
    """)
    done = fresh.python(script)
    [log] = (fresh.folder / "logs").glob(f"jaxrig-*-{int(done.stdout)}.log")
    assert log.read_text().count("x64 = True (default)") == done.stderr.count("x64 = True") == 2
