"""The choice on a GPU, with Triton's interpreter for the GPU and a script for the clock."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig import kernels
from jaxrig._config.caching import records
from jaxrig._triton import first_use, gpus
from jaxrig.kernels import _define, _status, _trials

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

X = np.arange(1.0, 7.0)


@triton.jit
def double_kernel(x, y, N: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, i < N), i < N)


@triton.jit
def edited_kernel(x, y, N: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < N) * 2, i < N)


@dataclasses.dataclass
class StandIn:
    """Times and faults are by block size. XLA takes one second."""

    seconds: dict = dataclasses.field(default_factory=lambda: {4: 0.8, 8: 0.5, 16: 0.1})
    faults: dict = dataclasses.field(default_factory=dict)
    model: str = "stand-in"
    timings: int = 0
    ran: list = dataclasses.field(default_factory=list)

    def run(self, launch, *arrays):
        from jaxrig._triton import interpreter

        block = launch.constants[-1]
        if isinstance(fault := self.faults.get(block, 1), Exception):
            raise fault
        jax.debug.callback(lambda: self.ran.append(block))
        return [y * fault for y in interpreter.run(launch, *arrays)]

    def time(self, call):
        self.timings += 1
        return self.seconds.get(self.block_in(call), 1.0)

    def block_in(self, call):
        """The block size with which a warm call runs, or `None` if it runs in XLA."""
        jax.block_until_ready(call())
        self.ran.clear()
        jax.block_until_ready(call())
        return self.ran[-1] if self.ran else None

    def block(self, function, x=X):
        np.testing.assert_array_equal(function(x), 2 * x)
        return self.block_in(lambda: function(x))


@pytest.fixture
def gpu(with_triton, monkeypatch, tmp_path, caplog):
    stand_in, real = StandIn(), gpus.attached()
    platform = real.platform if real else "cpu"
    monkeypatch.setattr(gpus, "attached", lambda: gpus.Gpu(platform, stand_in.model, stand_in.run))
    monkeypatch.setattr(_trials, "seconds_per_call", stand_in.time)
    monkeypatch.setattr(first_use, "open_store", lambda: records.Store(tmp_path / "tuning"))
    monkeypatch.setattr(_define, "defined", {})
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "jaxrig")
    return stand_in


def define(kernel=double_kernel, **changes):
    """Each definition is new to this process's caches, as it would be in another process."""

    def launch(call, x, *, BLOCK, slopes=False):
        if x.size > 100:
            raise NotImplementedError("that is too long")
        y = call(
            x, kernel=kernel, out_type=x, grid=triton.cdiv(x.size, BLOCK), N=x.size, BLOCK=BLOCK
        )
        return (y, jnp.full_like(x, 2)) if slopes else y

    parts = {"reference": lambda x: 2 * x, "launch": launch, "candidates": {"BLOCK": [4, 8]}}
    return kernels.define("double", **parts | changes)


def test_auto_takes_the_fastest_and_a_change_of_mode_reaches_jitted_functions(gpu, caplog):
    function = jax.jit(define())
    assert gpu.block(function) == 8
    assert "Triton is 2.00 times as fast as XLA, with BLOCK=8" in caplog.text
    with jaxrig.override(kernels="xla"):
        assert gpu.block(function) is None
    assert gpu.block(function) == 8


def test_auto_needs_a_clear_win_and_triton_does_not(gpu, caplog):
    gpu.seconds = {4: 0.95, 8: 2.0}
    function = jax.jit(define())
    assert gpu.block(function) is None
    assert "double uses XLA: for 8 float64, Triton is 1.05 times" in caplog.text
    with jaxrig.override(kernels="triton"):
        assert gpu.block(function) == 4
    (row,) = _status.of_tuning()
    assert (row["gpu"], row["auto uses"], row["triton"]) == ("stand-in", "XLA", triton.__version__)


@pytest.mark.parametrize("fault", [1 + 1e-6, np.nan, RuntimeError("out of shared memory")], ids=str)
def test_a_faulty_candidate_is_never_used(gpu, caplog, fault):
    gpu.faults = {8: fault}
    assert gpu.block(define()) == 4
    gpu.faults, words = {4: fault, 8: fault}, "out of shared memory|is off by"
    assert gpu.block(define()) is None  # although a winner was stored
    assert [r.levelname for r in caplog.records if "no candidate works" in r.message] == ["WARNING"]
    assert "no candidate works" in _status.of_tuning()[0]["reason"]
    with jaxrig.override(kernels="triton"), pytest.raises(jaxrig.ConfigError, match=words):
        define()(X)
    gpu.faults = {}
    assert gpu.block(define()) == 8  # a failure is tried again


def test_a_winner_is_kept_for_near_shapes_on_this_model_and_source(gpu):
    def is_tuned(function, x=X):
        before = gpu.timings
        assert gpu.block(function, x) == 8
        return gpu.timings > before

    assert is_tuned(define())
    assert not is_tuned(define(), np.arange(8.0))
    assert is_tuned(define(), np.arange(9.0))
    assert is_tuned(jax.vmap(define()), np.stack([X, X]))
    assert is_tuned(define(edited_kernel))
    gpu.model = "another"
    assert is_tuned(define())


def test_a_users_file_widens_the_candidates(gpu, tmp_path):
    assert gpu.block(define()) == 8
    (tmp_path / "jaxrig-kernels.toml").write_text("[double]\nBLOCK = 16")
    assert gpu.block(define()) == 16


def test_deterministic_times_nothing_and_ignores_what_was_timed(gpu, caplog):
    assert gpu.block(define()) == 8
    before = gpu.timings
    with jaxrig.override(deterministic=True):
        assert gpu.block(define()) is None
        with jaxrig.override(kernels="triton"):
            assert gpu.block(define()) == 4
    assert gpu.timings == before
    assert "deterministic forbids a timed choice" in caplog.text


def test_a_shape_that_the_launch_declines(gpu, caplog):
    assert gpu.block(define(), np.arange(101.0)) is None
    assert "that is too long" in caplog.text


def test_no_room_for_a_trial(gpu, caplog):
    def example(key, x):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    assert gpu.block(define(example=example)) is None
    with jaxrig.override(kernels="triton"):
        assert gpu.block(define(example=example)) == 4
    assert "unchecked: the GPU has no room" in caplog.text


def test_slopes_that_cannot_hold_the_derivative_are_caught(gpu, caplog):
    """The value and the gradient of its sum both agree, but each element reads another's input."""
    mirrored = kernels.define(
        "mirrored",
        reference=lambda x: 2 * x[::-1],
        launch=lambda call, x, slopes: (
            (2 * x[::-1], jnp.full_like(x, 2)) if slopes else 2 * x[::-1]
        ),
        slopes="x",
    )
    with (
        jaxrig.override(kernels="triton"),
        pytest.raises(jaxrig.ConfigError, match="derivative is off"),
    ):
        jax.jacfwd(mirrored)(X)


def test_a_first_use_deep_inside_a_program(gpu):
    double = define(slopes="x")
    with jaxrig.override(x64=False, debug_nans=True):
        found = jaxrig.map(
            jax.grad(lambda x: double(x) @ x), np.stack([X] * 4), backend="shard_map"
        )
    np.testing.assert_array_equal(found, [4 * X] * 4)
    (row,) = _status.of_tuning()
    assert (row["problem"].split()[:3], row["auto uses"]) == (["8", "float32", "slopes"], "Triton")


def test_a_candidate_that_runs_out_of_memory_is_not_stored_as_faulty(gpu):
    gpu.faults = dict.fromkeys((4, 8), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room"))
    assert gpu.block(jax.jit(define())) is None
    gpu.faults = {}
    assert gpu.block(jax.jit(define())) == 8


def test_auto_falls_back_if_no_example_can_be_made(gpu, caplog):
    assert gpu.block(jax.jit(define(example=lambda key, x: 1 / 0))) is None
    assert "ZeroDivisionError" in caplog.text


def test_an_override_that_equals_the_setting_beats_a_kernels_variable(gpu, monkeypatch):
    monkeypatch.setenv("JAXRIG_KERNEL_DOUBLE", "xla")
    function = jax.jit(define())
    assert gpu.block(function) is None
    with jaxrig.override(kernels="auto"):
        assert gpu.block(function) == 8
