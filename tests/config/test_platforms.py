"""Platforms that are missing or broken, played by plugins that wrap the CPU."""

import pytest

from jaxrig._config.startup import platforms
from jaxrig._hardware import vendors

pytestmark = pytest.mark.skipif(
    platforms.installed("auto") != ["cpu"]
    or not all(map(vendors.why_no_gpu, vendors.GPU_PLATFORMS)),
    reason="the stand-ins need a machine with no accelerator",
)

PLUGIN = """
    import jax.extend
    from jaxlib import xla_client

    def fail():
        raise RuntimeError("driver too old")

    def initialize():
        {step}
"""
WORKS = "jax.extend.backend.register_backend_factory({!r}, xla_client.make_cpu_client, priority=9)"
FAILS = "jax.extend.backend.register_backend_factory({!r}, fail, priority=9, fail_quietly=False)"
SHOW_GPU = "import jaxrig._hardware.vendors as g; g._DRIVERS[{!r}] = (__file__, 'VISIBLE')"


def install(fresh, name, step):
    fresh.write(f"site/jax_plugins/{name}_stand_in.py", PLUGIN.format(step=step.format(name)))


def test_no_device_and_no_plugin(fresh):
    fresh(f"""
        with raises("platform='cuda' (from argument)", "no device", "no plugin", "jax[cuda13]"):
            jaxrig.configure(platform="CUDA")
        with raises("cuda: ", "rocm: "):
            jaxrig.configure(platform="gpu")
        with raises("Did you mean 'cuda'"):
            jaxrig.configure(platform="cdua")
        assert not is_running()
        assert jaxrig.configure().platform == "cpu"
        {SHOW_GPU.format("cuda")}
        with raises("cuda: no plugin is installed (pip install"):
            jaxrig.configure(platform="gpu")
    """)


def test_a_plugin_with_no_device(fresh):
    install(fresh, "cuda", FAILS)
    fresh(
        """
        with raises("JAX_PLATFORMS", "cuda: there is no device (/dev/nvidiactl does not exist)."):
            jaxrig.configure()
        assert jaxrig.configure(platform="auto").platform == "cpu"
    """,
        JAX_PLATFORMS="cuda",
    )
    fresh('assert jaxrig.configure().platform == "cpu"', JAX_PLATFORMS="cuda,cpu")  # as in JAX


def test_a_slurm_job_with_no_gpu_is_not_told_of_its_nodes(fresh):
    show = SHOW_GPU.format("cuda")
    fresh(f"{show}\njaxrig.configure()", SLURM_JOB_ID="7")
    code = f"{show}\nwith warns_once('cuda device is present', 'cuda12'): jaxrig.configure()"
    fresh(code, SLURM_JOB_ID="7", SLURM_JOB_GPUS="0")


def test_a_fraction_of_the_gpu_is_left_as_jax_would_take_it(fresh):
    code = """
        assert jaxrig.map(abs, [-1])[0] == 1
        print(jaxrig.configure().gpu_memory, os.environ.get("XLA_CLIENT_MEM_FRACTION"))
    """
    assert fresh(code, XLA_PYTHON_CLIENT_MEM_FRACTION="4.0") == "4.0 4.0\n"
    assert fresh(code, XLA_PYTHON_CLIENT_PREALLOCATE="true") == "0.75 None\n"


@pytest.mark.parametrize("step", ["fail()", FAILS], ids=["on loading", "on starting"])
def test_a_plugin_that_fails(fresh, step):
    install(fresh, "rocm", step)
    fresh(f"""
        {SHOW_GPU.format("rocm")}
        with raises("its plugin failed", "driver too old"):
            jaxrig.configure(platform="gpu")
        with warns_once("rocm device is present", "driver too old"):
            assert jaxrig.configure().platform == "cpu"
        assert jaxrig.map(abs, [-1])[0] == 1
    """)


def test_auto_warns_of_a_gpu_with_no_plugin(fresh):
    fresh(f"""
        {SHOW_GPU.format("cuda")}
        with warns_once("cuda device is present", "pip install"):
            jaxrig.configure()
        jaxrig.configure()
    """)


def test_a_plugin_is_used_and_its_probe_overrules_the_table(fresh):
    install(fresh, "mlu", WORKS)
    fresh("""
        assert jaxrig.configure(platform="cpu").platform == "cpu"
        assert jaxrig.configure(platform="auto").platform == "mlu"
        device = jaxrig.devices()[0]
        assert device.vendor == "Cambricon" and device.supports("fp64")
        with raises("platform='cpu'", "holds mlu devices"):
            jaxrig.configure(platform="cpu")
        assert jaxrig.configure(platform="cpu", restart=True).platform == "cpu"
    """)


def test_a_device_without_float64(fresh):
    install(fresh, "mlu", WORKS)
    fresh("""
        import jaxrig._hardware.devices as devices
        devices._probe = lambda device, dtype: dtype != "float64"
        with raises("platform='mlu'", "float64", "x64=False"):
            jaxrig.configure(platform="mlu")
        with warns_once("Passing over mlu"):
            assert jaxrig.configure().platform == "cpu"
        assert jaxrig.configure().platform == "cpu"
        assert jaxrig.configure(platform="mlu", x64=False).platform == "mlu"
        with raises("float64"):
            jaxrig.compat.jax_enable_x64(True)
        assert jaxrig.settings().x64 is False
    """)
