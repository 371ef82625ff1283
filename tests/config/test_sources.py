"""Which value wins, and values as people type them."""

import os

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrig
from jaxrig._config import flags, state, values
from jaxrig._config.record import Record, record
from jaxrig._config.sources import precedence
from jaxrig._support.errors import warn_once

from helpers import clean_environment


@pytest.fixture
def unconfigured(monkeypatch, tmp_path):
    """`precedence.resolve` as a new process would see it, in an empty folder."""
    for variable in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(variable)
    for field, value in vars(Record()).items():
        if field != "written":
            monkeypatch.setattr(record, field, value)
    monkeypatch.chdir(tmp_path)
    warn_once.cache_clear()
    return precedence.resolve


def test_each_source_beats_the_next(fresh):
    fresh.write("jaxrig.toml", "cpu-devices = 4")
    fresh("""
        def winner():
            found = jaxrig.configure()
            return found.cpu_devices, os.path.basename(found.source("cpu_devices"))

        os.rename("jaxrig.toml", "aside")
        jaxrig.prefer(cpu_devices=3)
        assert winner() == (3, "prefer")
        os.rename("aside", "jaxrig.toml")
        assert winner() == (4, "jaxrig.toml")
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=5"
        assert winner() == (5, "XLA_FLAGS")
        os.environ["JAX_NUM_CPU_DEVICES"] = "6"
        assert winner() == (6, "JAX_NUM_CPU_DEVICES")
        os.environ["JAXRIG_CPU_DEVICES"] = "7"
        assert winner() == (7, "JAXRIG_CPU_DEVICES")
        jaxrig.configure(cpu_devices=8)
        assert winner() == (8, "argument")
        assert os.environ["XLA_FLAGS"] == "--xla_force_host_platform_device_count=8"
    """)


def test_changes_by_other_libraries(fresh):
    fresh("""
        import jax, numpyro
        jax.config.update("jax_debug_nans", True)
        jax.config.update("jax_num_cpu_devices", 3)
        for _ in range(2):
            found = jaxrig.configure()
            assert (found.debug_nans, found.cpu_devices) == (True, 3)
            assert found.source("debug_nans") == found.source("cpu_devices") == "jax.config"
        numpyro.enable_x64(False)
        jax.config.update("jax_enable_x64", False)
        assert jaxrig.settings().x64 is False
        assert jaxrig.settings().source("x64") == "changed outside jaxrig"
        assert jaxrig.configure().x64 is True
    """)


def test_jaxs_own_variables(fresh):
    fresh(
        """
        found = jaxrig.configure()
        assert (found.x64, found.source("x64")) == (False, "JAX_ENABLE_X64")
        assert (found.platform, found.source("platform")) == ("cpu", "JAXRIG_PLATFORM")
        import jax
        assert jax.numpy.ones(1).dtype == "float32"
    """,
        JAX_ENABLE_X64="0",
        JAX_PLATFORM_NAME="gpu",
        JAXRIG_PLATFORM=" CPU ",
    )


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        *(("JAXRIG_DEBUG_NANS", t, "debug_nans", True) for t in ("1", "true", "Yes", " on ")),
        *(("JAXRIG_X64", t, "x64", False) for t in ("0", "False", "NO", "off\r")),
        ("JAXRIG_X64", "  ", "x64", True),
        ("JAXRIG_CORES", " 3 ", "cores", 3),
        ("JAXRIG_PROGRESS", "Auto", "progress", "auto"),
        ("JAXRIG_CACHE_DIR", "OFF", "cache_dir", "off"),
        ("JAXRIG_LOG_LEVEL", "WARN", "log_level", "warning"),
        (
            "JAXRIG_XLA_FLAGS",
            "--xla_a --xla_b='c d'",
            "xla_flags",
            {"xla_a": "true", "xla_b": "'c d'"},
        ),
        ("JAX_PLATFORMS", "rocm,cpu", "platform", "rocm"),
        ("JAX_NUM_CPU_DEVICES", "-1", "cpu_devices", "auto"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "4.0", "gpu_memory", 4.0),
        ("XLA_FLAGS", "--xla_a=1 intra_op_parallelism_threads=1", "xla_flags", {"xla_a": "1"}),
        ("XLA_FLAGS", "--xla_a=1 --xla_a=2", "xla_flags", {"xla_a": "2"}),
        ("JAX_PLATFORMS", "", "platform", "auto"),
        ("JAX_PLATFORM_NAME", "GPU", "platform", "gpu"),
        ("JAX_DISABLE_JIT", "1", "eager", True),
        ("JAX_ENABLE_COMPILATION_CACHE", "false", "cache_dir", "off"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "true", "gpu_memory", 0.75),
    ],
)
def test_variables_as_typed(unconfigured, monkeypatch, variable, text, name, value):
    monkeypatch.setenv(variable, text)
    assert unconfigured()[name].value == value
    if variable.startswith("JAXRIG"):
        assert getattr(jaxrig.env, variable) == value


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("JAXRIG_X64", "maybe", r"x64='maybe' \(from JAXRIG_X64\).*true or false"),
        ("JAXRIG_CORES", "0", "JAXRIG_CORES.*'auto', or a whole number from 1"),
        ("JAXRIG_CPU_DEVICES", "1000000", "to 4096"),
        ("JAXRIG_GPU_MEMORY", "80", "at most 1"),
        ("JAXRIG_CPU_DEVICE", "2", "Did you mean 'JAXRIG_CPU_DEVICES'"),
        ("JAXRIG_X46", "0", "Did you mean 'JAXRIG_X64'"),
        ("JAXRIG_XLA_FLAGS", "--xla_a=1 intra_op=1 --xla_b", "would ignore 'intra_op=1'"),
        ("XLA_FLAGS", "intra_op=1 --xla_b", "XLA_FLAGS.*name of a file"),
    ],
)
def test_bad_variables(unconfigured, monkeypatch, variable, text, message):
    monkeypatch.setenv(variable, text)
    with pytest.raises(jaxrig.ConfigError, match=message):
        unconfigured()


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PJRT_NPROC", "0"),
        ("JAX_NUM_CPU_DEVICES", "0"),
        ("XLA_CLIENT_MEM_FRACTION", "half"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "none"),
        ("TRITON_INTERPRET", "2"),
        ("XLA_FLAGS", "--xla_force_host_platform_device_count=0"),
        ("XLA_FLAGS", "--xla_a=1 intra_op=1 --xla_force_host_platform_device_count=3"),
    ],
)
def test_what_jax_would_overlook_costs_one_warning(unconfigured, monkeypatch, variable, text):
    before = unconfigured()
    monkeypatch.setenv(variable, text)
    with pytest.warns(jaxrig.JaxrigWarning, match=f"{variable}.*ignore"):
        unconfigured()
    assert unconfigured() | {"xla_flags": None} == before | {"xla_flags": None}


@pytest.mark.parametrize("service", ["JAXRIG", "JAXRIG_COORDINATOR", "JAXRIG_KERNEL_GATEWAY"])
def test_a_kubernetes_service_is_no_setting(unconfigured, monkeypatch, service):
    before, address = unconfigured(), "tcp://127.0.0.1:7000"
    added = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "7000", "SERVICE_PORT_GRPC": "7000"}
    added |= {"PORT": address, "PORT_7000_TCP": address, "PORT_7000_TCP_PROTO": "tcp"}
    for part, text in added.items():
        monkeypatch.setenv(f"{service}_{part}", text)
    assert (unconfigured(), state.kernel_modes()) == (before, {})
    monkeypatch.setenv("JAXRIG_COORDINATR", "host:1")
    with pytest.raises(jaxrig.ConfigError, match="Did you mean"):
        unconfigured()


def test_a_variable_like_no_setting_only_warns(unconfigured, monkeypatch):
    monkeypatch.setenv("JAXRIG_CHECKOUT", "1")
    with pytest.warns(jaxrig.JaxrigWarning, match="JAXRIG_CHECKOUT"):
        unconfigured()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cpu_device": 2}, "'cpu_device' .* Did you mean 'cpu_devices'"),
        ({"jax_enable_x64": True}, "Did you mean 'x64'"),
        ({"x64": None}, "x64=None .*true or false"),
        ({"cpu_devices": True}, "cpu_devices=True"),
        ({"cores": 1.5}, "cores=1.5"),
        ({"cache_dir": True}, "the path of a folder"),
        ({"xla_flags": ["--xla_a"]}, "a dict of flags"),
        ({"restart": "maybe"}, "restart='maybe'"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises(jaxrig.ConfigError, match=message):
        jaxrig.configure(**given)


def test_env_is_read_at_each_access(monkeypatch):
    assert jaxrig.env.JAXRIG_CORES == "auto"
    monkeypatch.setenv("JAXRIG_CORES", "3")
    assert jaxrig.env.JAXRIG_CORES == 3
    with pytest.raises(AttributeError, match="Did you mean 'JAXRIG_CORES'"):
        _ = jaxrig.env.JAXRIG_CORE


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("jaxrig.toml", b'x64 = false\ncache_dir = "kept"\n'),
        ("jaxrig.toml", b'\xef\xbb\xbfX64 = "Off"\r\ncache-dir = "kept"\r\n'),
        ("jaxrig.toml", b'[tool.jaxrig]\nx64 = 0\ncache_dir = "kept"'),
        ("jaxrig.toml", b'[jaxrig]\nx64 = 0\ncache_dir = "kept"'),
        ("pyproject.toml", b'[tool.ruff]\na = 1\n[tool.jaxrig]\nx64 = false\ncache_dir = "kept"'),
    ],
)
def test_the_nearest_file_upward(unconfigured, tmp_path, monkeypatch, name, content):
    (tmp_path / "jaxrig.toml").write_text("eager = true")
    deep = tmp_path / "project" / "deep"
    deep.mkdir(parents=True)
    (deep / "pyproject.toml").write_text("not TOML, and none of ours")
    (deep.parent / name).write_bytes(content)
    monkeypatch.chdir(deep)
    found = unconfigured()
    assert (found["x64"].value, found["x64"].source) == (False, str(deep.parent / name))
    assert (found["cache_dir"].value, found["eager"].value) == (str(deep.parent / "kept"), False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x64 = True", r"jaxrig.toml cannot be read.*line 1.*x64 = true"),
        ("x64 = true".encode("utf-16"), "saved as UTF-8"),
        (b"debug_nan = true", r"jaxrig.toml\) is not a setting. Did you mean 'debug_nans'"),
        (b"cpu_devices = 2\ncpu-devices = 3", "cpu_devices is given twice"),
        (b"[tool.other]\nx64 = false", r"\[tool.jaxrig\]"),
        pytest.param(b"#" * 2**21, "limit of 1 MiB", id="large"),
        pytest.param(b"x64 = " + b"[" * 5000 + b"]" * 5000, "100 levels", id="lists"),
        pytest.param(b"x64 = " + b"{a = " * 5000, "100 levels", id="tables"),
        pytest.param(b"a." * 400_000 + b"a = 1", "100 levels", id="keys"),
        pytest.param(b'"a".' * 200_000 + b"a = 1", "100 levels", id="quoted keys"),
    ],
)
def test_bad_files(unconfigured, tmp_path, content, message):
    (tmp_path / "jaxrig.toml").write_bytes(content)
    with pytest.raises(jaxrig.ConfigError, match=message):
        unconfigured()


def test_brackets_and_dots_in_text_are_no_levels(unconfigured, tmp_path):
    name = "[a." * 200
    (tmp_path / "jaxrig.toml").write_text(f"# {name}\nxla_flags.xla_dump_to = '{name}'")
    assert unconfigured()["xla_flags"].value == {"xla_dump_to": name}


def test_a_broken_pyproject_matters_only_if_it_has_settings(unconfigured, tmp_path):
    (tmp_path / "pyproject.toml").write_text('dependencies = ["jaxrig"')
    assert unconfigured()["x64"].source == "default"
    (tmp_path / "pyproject.toml").write_text("#" * 2**21)
    with pytest.warns(jaxrig.JaxrigWarning, match="skipped.*1 MiB"):
        unconfigured()
    (tmp_path / "pyproject.toml").write_text("[tool.jaxrig]\nx64 = False")
    with pytest.raises(jaxrig.ConfigError, match="cannot be read"):
        unconfigured()


@pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
@pytest.mark.parametrize("name", ["jaxrig.toml", "pyproject.toml"])
@pytest.mark.parametrize("value", ["false", "not TOML"])
@pytest.mark.parametrize("fault", ["anyone can write", "another user"])
def test_a_file_that_others_control_is_skipped(
    unconfigured, tmp_path, monkeypatch, name, value, fault
):
    (tmp_path / "jaxrig.toml").write_text("eager = true")
    (tmp_path / "jaxrig.toml").chmod(0o664)
    (folder := tmp_path / "shared").mkdir()
    (path := folder / name).write_text(f"[tool.jaxrig]\nx64 = {value}")
    if fault == "anyone can write":
        path.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    monkeypatch.chdir(folder)
    with pytest.warns(jaxrig.JaxrigWarning, match=f"{name} are skipped.*{fault}"):
        unconfigured()
    assert (unconfigured()["x64"].source, unconfigured()["eager"].value) == ("default", True)


@pytest.mark.slow
@given(st.dictionaries(st.from_regex(r"xla_[a-z]+", fullmatch=True), st.text("ab '\"\\=-$")))
def test_flags_survive_being_written_and_read(given_flags):
    parsed = values.xla_flags(given_flags)
    assert parsed.keys() == given_flags.keys()
    assert values.xla_flags(flags.as_text(parsed)) == parsed == values.xla_flags(parsed)


def test_settings_print_as_a_table_of_plain_text():
    found = jaxrig.Settings(
        **jaxrig.settings().to_dict() | {"log_dir": "<script>"},
        _sources=dict.fromkeys(jaxrig.settings().to_dict(), "a & b"),
    )
    assert "cpu_devices 4 a & b" in " ".join(repr(found).split())
    assert "&lt;script&gt;" in found._repr_html_()
    assert "<script>" not in found._repr_html_()


def test_numpy_values_are_fine():
    with jaxrig.override(x64=np.False_):
        assert jax.config.jax_enable_x64 is False


def test_variables_that_would_stop_jaxs_import(fresh):
    code = """
        with raises("JAX_DEBUG_INFS", "'perhaps'"):
            jaxrig.configure()
        del os.environ["JAX_DEBUG_INFS"]
        found = jaxrig.configure()
        assert (found.x64, found.source("x64")) == (False, "JAX_ENABLE_X64")
        assert found.source("cpu_devices") == found.source("debug_nans") == "default"
    """
    fresh(
        code,
        JAX_ENABLE_X64=" Off ",
        JAX_NUM_CPU_DEVICES="",
        JAX_DEBUG_NANS="",
        JAX_DEBUG_INFS="perhaps",
    )


@pytest.mark.skipif(os.name != "posix", reason="elsewhere it cannot be deleted")
def test_a_deleted_working_folder(unconfigured, tmp_path):
    tmp_path.rmdir()
    assert unconfigured()["x64"].source == "default"


def test_one_kernels_variable_overrules_the_setting_but_not_an_override(fresh):
    fresh(
        """
        from jaxrig._config.state import kernel_mode as mode
        assert jaxrig.configure().kernels == "interpret"
        jaxrig.configure(kernels="auto")
        assert (mode("chi2"), mode("cstat")) == ("xla", "auto")
        assert (jaxrig.env.JAXRIG_KERNEL_CHI2, jaxrig.env.JAXRIG_KERNEL_CSTAT) == ("xla", None)
        with jaxrig.override(kernels="triton"):
            assert mode("chi2") == "triton"
        os.environ["JAXRIG_KERNEL_CHI2"] = "tritn"
        with raises("JAXRIG_KERNEL_CHI2", "'triton'"):
            jaxrig.configure()
        """,
        JAXRIG_KERNEL_CHI2=" XLA",
        TRITON_INTERPRET="1",
    )
