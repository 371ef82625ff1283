"""Generated kernels, short of a GPU: they compile, lower, are kept, and are checked before use."""

import contextlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxrig
from jaxrig import kernels
from jaxrig._compile.triton import check, operations
from jaxrig._compile.xla import guards
from jaxrig._config.caching import records
from jaxrig._hardware import devices as hardware
from jaxrig._sampling.nuts import executors
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.trajectories import Schedule, Sizes
from jaxrig._triton import first_use, gpus
from jaxrig.kernels import _choice

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("with_triton")]

GRID = np.linspace(0, 1, 50)
XS = np.random.default_rng(0).uniform(0.5, 1, (70, 2))


def ode(p):
    return odeint(lambda y, t: -p[0] * y, p[1], GRID[:3])


def vector_state(p):
    def step(state):
        count, y = state
        return count + 1, jnp.sin(jnp.roll(y, 1)) + y.max() * y[count] / 9

    return lax.while_loop(lambda state: state[0] < 5 * p[0], step, (0, p[1] * GRID))[1]


def path_in_a_branch(p):
    def misfit():
        path = lax.scan(lambda y, t: (y * p[0] + t, y), p[1], GRID)[1]
        return jnp.sum((path - jnp.interp(p[0], GRID, GRID**2)) ** 2), path > 1

    return lax.cond(p[0] > 0.7, misfit, lambda: (0.0, GRID > 2))


def shared_steps(p):
    """Every item takes the same steps, so the body of the loop does not read its test."""

    def step(state):
        count, y = state
        return count + 1, y.at[count].add(y[count - 1])

    return lax.while_loop(lambda state: state[0] ** 2 < 999, step, (0, p[0] * GRID))[1]


def every_operation(p):
    x, y = p
    unary = operations.LIBDEVICE.keys() - {"atan2", "fma", "nextafter", "pow", "rint"}
    floats = [getattr(lax, name)(x) for name in sorted(unary) if hasattr(lax, name)]
    floats += [lax.atan2(x, y), lax.nextafter(x, y), x**y, x % y, jnp.rint(x), -x, x * 0.1]
    integers = []
    for dtype in (np.int8, np.uint16, np.int32, jax.dtypes.canonicalize_dtype(np.uint64)):
        i, j = (p * 99).astype(dtype)
        integers += [i // j, i % j, i << j, i >> j, -i, jnp.maximum(i, j), (i > j) < (x > y)]
    return floats, integers, jnp.linalg.solve(jnp.outer(p, p) + jnp.eye(2), p)


def stages(fn, gpu, dtype=np.float64):
    with kernels.target(*gpu) as target:
        (code,) = target.compile(lambda xs: jaxrig.map(fn, xs, lowering="triton"), XS.astype(dtype))
    return code


@pytest.mark.parametrize("gpu", [("cuda", 80), ("cuda", 90), ("rocm", "gfx942")], ids=str)
@pytest.mark.parametrize("fn", [ode, vector_state, path_in_a_branch, shared_steps, every_operation])
def test_float64_compiles_with_no_float32(fn, gpu):
    code = stages(fn, gpu)
    assert "f64" in code["ttir"]
    assert "f32" not in re.sub(r'"[^"]*"', "", code["ttir"])
    assert f"sm_{gpu[1]}" in code["ptx"] if gpu[0] == "cuda" else gpu[1] in code["amdgcn"]


@pytest.mark.parametrize("gpu", [("cuda", 90), ("rocm", "gfx942")], ids=str)
def test_float32_compiles_with_no_float64(gpu):
    with jax.enable_x64(False):
        code = stages(lambda p: every_operation(p)[0], gpu, np.float32)
    assert "f64" not in re.sub(r'"[^"]*"', "", code["ttir"])


def chains_of_nuts():
    """The arguments with which `map` takes a few draws of many chains."""

    def model(y):
        mean = numpyro.sample("mean", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("scale", dist.HalfNormal())), obs=y)

    with warnings.catch_warnings(action="ignore"):
        found = jaxrig.sample_many(model, XS[:4], key=0, chains=2, warmup=50, draws=1)
    density = Density.of(found._snapshot("extend"), is_forward=False)
    schedule = Schedule(*np.int32([49, 51, 50]), np.int32([3, 3]))
    return found._sequel.run.chains, (density, schedule, Sizes(2, 3, is_alone=False))


def test_nuts_is_one_kernel_that_takes_the_same_steps_as_under_vmap():
    chains, args = chains_of_nuts()
    with jaxrig.override(kernels="interpret"):
        found, expected = (
            jaxrig.map(executors._advance, chains, args=args, lowering=name)
            for name in ("triton", "vmap")
        )
    assert expected[1].stats.num_steps.min() > 0
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-8, 1e-10), found, expected)


def test_nuts_compiles_for_a_gpu():
    chains, args = chains_of_nuts()
    with kernels.target("cuda", 90) as target:
        (code,) = target.compile(
            lambda xs: jaxrig.map(executors._advance, xs, args=args, lowering="triton"), chains
        )
    assert "sm_90" in code["ptx"]


def of_a_subnormal(x):
    names = ("sqrt", "floor", "ceil", "sin", "tanh", "log1p", "expm1", "cbrt")
    return [*(getattr(jnp, name)(x) for name in names), lax.rsqrt(x), lax.rem(x, 3 * x)]


def test_subnormal_float32_is_not_taken_for_zero():
    def fn(p):
        return jnp.sqrt(p[0]), jnp.floor(p[0]), jnp.ceil(p[0]), jnp.log1p(p[0]), jnp.sin(p[0])

    with jax.enable_x64(False):
        assert ".ftz" not in stages(fn, ("cuda", 90), np.float32)["ptx"]


@pytest.mark.gpu
def test_subnormal_float32_on_a_gpu():
    xs = np.float32([1e-40, -1e-40, 1e-38])
    found = jaxrig.map(of_a_subnormal, xs, lowering="triton")
    np.testing.assert_allclose(found, jax.vmap(of_a_subnormal)(xs), rtol=1e-4)


def with_its_sums(length, beside=0):
    """Gives each element its thread's copy of a sum of products. A vector `beside` adds warps."""

    def fn(p):
        def step(_, state):
            y, _, other = state
            return jnp.sin(y), jnp.sum(y * y) + 0 * y, jnp.sin(other)

        y = p[0] * np.linspace(1, 2, length) + p[1]
        return lax.fori_loop(0, 20, step, (y, y, p[0] * np.arange(beside)))[1:]

    return fn


SUMS = [(17, 0), (32, 0), (64, 0), (128, 0), (32, 512), (128, 512), (256, 512), (512, 0)]


@pytest.mark.parametrize(("length", "beside"), SUMS)
def test_no_product_is_fused_with_another_threads_term(length, beside):
    ptx = stages(with_its_sums(length, beside), ("cuda", 90))["ptx"]
    received = set(re.findall(r"shfl\.sync\.bfly\.b32\s+(%\w+)", ptx))
    additions = set()
    for op, result, operands in re.findall(r"^\s*([\w.]+)\s+(%\w+), (.*);", ptx, re.MULTILINE):
        if received.intersection(re.findall(r"%\w+", operands)):
            if op.startswith(("add", "fma")) and op.endswith("f64"):
                additions.add(op.partition(".")[0])
            elif op.startswith(("mov", "cvt", "shl", "or")):  # these join a float64's halves
                received.add(result)
    assert additions == {"add"}


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "beside"), SUMS)
def test_threads_agree_on_a_sum_on_a_gpu(length, beside):
    sums, _ = jaxrig.map(with_its_sums(length, beside), XS, lowering="triton")
    np.testing.assert_array_equal(np.ptp(np.asarray(sums), axis=1), 0)


@pytest.mark.cpu
@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("call", [jaxrig.map, jaxrig.map_sum])
def test_auto_lowers_one_launch_for_cuda(with_plugin, call, devices):
    with kernels.target("cuda", 90):
        traced = jax.jit(lambda xs: call(vector_state, xs, devices=devices)).trace(XS)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r"custom_call @triton_kernel_call", text)) == 1


@pytest.mark.cpu
def test_a_target_does_not_keep_a_map_from_running_here():
    with kernels.target("cuda", 90):
        found = jax.jit(lambda xs: jaxrig.map(vector_state, xs))(XS)
    np.testing.assert_allclose(found, jax.vmap(vector_state)(XS), rtol=1e-12)


def test_a_second_run_compiles_nothing(with_plugin, fresh):
    code = """
        jaxrig.configure(platform="cpu", cache_dir="cache")
        import jax, jax.numpy as jnp
        from jaxrig._triton import compiler
        from jax_triton import triton_lib
        compile_anew = triton_lib.compile_ttir_inplace
        def counted(*args):
            open("compiled", "a").write("x")
            return compile_anew(*args)
        triton_lib.compile_ttir_inplace = counted
        fn = lambda x: jax.lax.fori_loop(0, 99, lambda i, y: jnp.sin(y), x)
        with jaxrig.kernels.target("cuda", 90):
            traced = jax.jit(lambda xs: jaxrig.map(fn, xs, devices=1)).trace(jnp.ones(%d))
            assert "triton_kernel_call" in traced.lower(lowering_platforms=("cuda",)).as_text()
    """
    fresh(code % 5000)
    fresh(code % 7777)
    assert (fresh.folder / "compiled").read_text() == "x"


@pytest.fixture
def gpu(request, monkeypatch, tmp_path):
    """The interpreter stands in for an attached GPU. Set `fault` to change what a launch gives."""
    if request.config.getoption("gpu"):
        pytest.skip("it has a stand-in of its own")

    class StandIn:
        fault = staticmethod(lambda y: y)

    def run(*args):
        return list(map(StandIn.fault, gpus.interpreter().runner(*args)))

    devices = tuple(jax.local_devices())
    monkeypatch.setattr(hardware, "is_accelerator", lambda device: device == devices[0])
    monkeypatch.setattr(hardware, "default_devices", lambda: devices[:1])
    monkeypatch.setattr(gpus, "attached", lambda: gpus.Gpu("cpu", request.node.name, run))
    monkeypatch.setattr(first_use, "open_store", lambda: records.Store(tmp_path / "tuning"))
    return StandIn


def test_a_sound_kernel_is_one_dispatch(gpu):
    plan = jaxrig.explain(vector_state, XS)
    assert (plan.lowering, plan.route) == ("triton", "direct")
    np.testing.assert_allclose(jaxrig.map(vector_state, XS), jax.vmap(vector_state)(XS), rtol=1e-12)
    with jaxrig.override(kernels="xla"):
        assert jaxrig.explain(vector_state, XS).lowering == "vmap"


def test_a_verdict_serves_the_next_run(gpu, monkeypatch):
    tries = []
    monkeypatch.setattr(check, "_compare_with_xla", lambda *given: tries.append(given))
    for attached in (gpus.interpreter(), gpus.interpreter()):  # each has a runner of its own
        monkeypatch.setattr(gpus, "attached", lambda attached=attached: attached)
        check._verdicts.cache_clear()
        assert jaxrig.explain(vector_state, XS).lowering == "triton"
    assert len(tries) == 1


def refuse(y):
    raise RuntimeError("ptxas gave up")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda y: y * (1 + 1e-6), "differ from XLA's"),
        (lambda y: y.at[0].set(np.nan), "differ from XLA's"),
        (refuse, "ptxas gave up"),
    ],
)
def test_a_faulty_kernel_is_not_used(gpu, fault, words):
    gpu.fault = fault
    with pytest.warns(jaxrig.JaxrigWarning, match=words):
        found = jaxrig.map(vector_state, XS)
    np.testing.assert_allclose(found, jax.vmap(vector_state)(XS), rtol=1e-12)
    with pytest.raises(ValueError, match=words):
        jaxrig.map(vector_state, XS, lowering="triton")


def test_chaos_is_no_fault(gpu):
    def logistic_map(p):
        return lax.fori_loop(0, 300, lambda _, x: 3.9 * x - 3.9 * x * x, p[0] - 0.1)

    gpu.fault = lambda y: y + 0.01  # as a fused multiply-add would come to, after so many steps
    assert jaxrig.explain(logistic_map, XS).lowering == "triton"


@pytest.mark.parametrize(
    ("rows", "lowering"), [([1], "triton"), ([0], "vmap"), (range(1, 64, 2), "vmap")], ids=str
)
def test_rounding_may_tip_a_few_unsteady_items_into_nan(gpu, rows, lowering):
    def logistic_map(rate):
        return lax.fori_loop(0, 300, lambda _, x: rate * x - rate * x * x, 0.3)

    rates = np.tile([2.5, 3.9], 35)  # which settles, and which is chaotic
    gpu.fault = lambda y: y.at[0, np.array(rows)].set(np.nan)
    with warnings.catch_warnings(action="ignore", category=jaxrig.JaxrigWarning):
        assert jaxrig.explain(logistic_map, rates).lowering == lowering


def test_the_host_decides_if_xla_is_wrong_on_the_gpu(gpu, monkeypatch):
    def evaluate(program, target, sample, host, sound=check._evaluate):
        error = 1e-3 * (target.lowering == "vmap" and host is None)
        return [y + error for y in sound(program, target, sample, host)]

    monkeypatch.setattr(check, "_evaluate", evaluate)
    assert jaxrig.explain(vector_state, XS).lowering == "triton"


@pytest.mark.parametrize("status", ["RESOURCE_EXHAUSTED", "INTERNAL"])
@pytest.mark.parametrize("on_host_too", [False, True])
def test_xla_may_fail_in_the_check(gpu, monkeypatch, status, on_host_too):
    def evaluate(program, target, sample, host, sound=check._evaluate):
        if target.lowering == "vmap" and (host is None or on_host_too):
            raise jax.errors.JaxRuntimeError(status)
        return sound(program, target, sample, host)

    monkeypatch.setattr(check, "_evaluate", evaluate)
    with pytest.warns(match=status) if on_host_too else contextlib.nullcontext():
        plan = jaxrig.explain(lambda p: lax.fori_loop(0, 99, lambda _, y: y * p, p), XS)
    assert plan.lowering == ("vmap" if on_host_too else "triton")


def test_the_check_keeps_to_max_memory(gpu, monkeypatch):
    """XLA stores 8 kB for each item. It stands in for the kernel too, to spare the interpreter."""
    series, sizes, sound = np.linspace(0, 1, 1000), [], jax.device_get

    def misfit(p):
        path = lax.scan(lambda y, t: (y * p[0] + t, y), p[1], series[:20])[1]
        return jnp.var(jnp.sin(path[-1] * series))

    monkeypatch.setattr(jax, "device_get", lambda ys: (sizes.append(len(ys[0])), sound(ys))[1])
    monkeypatch.setattr(check, "_evaluate", in_xla_only(check._evaluate))
    jaxrig.explain(misfit, XS, lowering="triton", max_memory="100kB")
    assert 8000 * max(sizes) <= 100_000
    assert sum(sizes) == 2 * check.SAMPLE_SIZE


def in_xla_only(evaluate):
    return lambda program, target, *rest: evaluate(
        program, target._replace(lowering="vmap", gpu=None), *rest
    )


def test_gpus_of_another_architecture_get_no_kernel(gpu, monkeypatch):
    monkeypatch.setattr(gpus, "_architecture", lambda device: "8.6" if device.id == 1 else "9.0")
    monkeypatch.setattr(check, "find_fault", lambda *_: None)
    assert jaxrig.explain(vector_state, XS).lowering == "triton"
    plan = jaxrig.explain(vector_state, XS, devices=jax.devices()[:2])
    assert plan.lowering == "vmap"
    assert "CUDA_VISIBLE_DEVICES" in plan.reasons[-1]
    assert "first GPU" in _choice.obstacle("auto")


@pytest.mark.gpu
def test_float32_products_pass_the_check_on_a_gpu():
    table = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32)
    xs = np.random.default_rng(1).normal(size=(256, 64)).astype(np.float32)
    with jaxrig.override(matmul_precision="default"):  # with which XLA's keep ten bits
        found = jaxrig.map(lambda x, table: table @ x, xs, args=(table,), lowering="triton")
    np.testing.assert_allclose(found, xs.astype(float) @ table.T, atol=1e-4)


def test_a_counted_loop_that_no_item_reaches_does_not_hold_up_the_check(gpu):
    def fn(p):
        def ages():
            return lax.fori_loop(0, 10**9, lambda _, y: jnp.sin(y), p[1])

        return lax.cond(p[0] > 9, ages, lambda: p[1])

    guarded = guards.apply(jax.make_jaxpr(fn)(XS[0]).jaxpr)
    batched = jax.make_jaxpr(jax.vmap(lambda p: jax.core.eval_jaxpr(guarded, (), p)))(XS)
    assert lax.scan_p not in {eqn.primitive for eqn in batched.eqns}  # so as to fail, and not hang
    np.testing.assert_array_equal(jaxrig.map(fn, XS, lowering="triton"), XS[:, 1])


def test_long_data_is_left_to_xla_unless_its_steps_are_a_loop(gpu, monkeypatch):
    """On an H100, 256 fits of 100,000 points took 561 ms with a thread each, and 18 ms in XLA."""
    monkeypatch.setattr(check, "find_fault", lambda *_: None)  # the interpreter would take minutes
    series = np.linspace(0, 1, 100_000)

    def descend(p):
        def step(rate):
            return rate - jnp.mean((jnp.exp(rate * series) - series) * series)

        return lax.while_loop(lambda rate: rate > -p[1], step, p[0])

    def misfit_of_a_path(p):
        path = lax.scan(lambda y, t: (y * p[0] + t, y), p[1], series)[1]
        return jnp.sum((path - series) ** 2)

    assert "XLA is as fast for vectors of this length" in jaxrig.explain(descend, XS).reasons[-1]
    assert jaxrig.explain(misfit_of_a_path, XS).lowering == "triton"


def test_a_long_job_is_many_launches(gpu):
    def fn(p):
        return lax.while_loop(
            lambda x: x < 1, lambda x: lax.fori_loop(0, 10**6, lambda _, y: y + p, x), p
        )

    plan = jaxrig.explain(fn, np.ones(2**18))
    assert (plan.lowering, plan.route, plan.batch_size) == ("triton", "chunks", 2**16)


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [ode, vector_state, path_in_a_branch, shared_steps])
def test_on_a_gpu(fn):
    xs = np.random.default_rng(0).uniform(0.5, 1, (100_003, 2))
    assert jaxrig.explain(fn, xs, devices=1).lowering == "triton"
    found, expected = jaxrig.map(fn, xs, devices=1), jax.jit(jax.vmap(fn))(xs)
    for y, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(y, wanted, rtol=1e-9)
