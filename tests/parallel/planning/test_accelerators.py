"""The plan for an accelerator: what is transferred and dispatched, and when the CPU is better.

Without `--gpu`, the first CPU devices stand in for accelerators and the last two for the host's.
"""

import dataclasses
import signal
import threading

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optimistix as optx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive
from numpyro.distributions import Normal

import jaxrig
from jaxrig._compile import lowering
from jaxrig._config import state
from jaxrig._config.record import record
from jaxrig._hardware import devices as hardware
from jaxrig._parallel.host import schedule
from jaxrig._parallel.host.checkpoints import spot_checks
from jaxrig._parallel.planning import sizes


@pytest.fixture(autouse=True)
def accelerators(request, monkeypatch):
    count, devices = getattr(request, "param", 1), tuple(jax.local_devices())
    if request.config.getoption("as_gpu"):
        pytest.skip("it has stand-ins of its own")
    if not request.config.getoption("gpu"):
        monkeypatch.setattr(hardware, "is_accelerator", lambda device: device in devices[:2])
        monkeypatch.setattr(hardware, "host_devices", lambda: devices[2:])
    elif len(devices) < count:
        pytest.skip(f"needs {count} GPUs")
    monkeypatch.setattr(hardware, "default_devices", lambda: devices[:count])
    return devices[:count]


on_one_and_two = pytest.mark.parametrize("accelerators", [1, 2], indirect=True)


@dataclasses.dataclass
class Traffic:
    steps: list = dataclasses.field(default_factory=list)
    """In order: "dispatch" for each call of the user's function, and "send" for each upload."""
    sent: list = dataclasses.field(default_factory=list)
    fetched: int = 0

    @property
    def dispatches(self):
        return self.steps.count("dispatch")


@pytest.fixture
def watch(monkeypatch):
    """`watch(call)` gives the call's result and its `Traffic`."""
    asarray, device_put, dispatch = np.asarray, jax.device_put, jax.stages.Compiled.__call__

    def watched(call):
        traffic = Traffic()

        def on_fetch(x, *args, **kwargs):
            traffic.fetched += x.nbytes if isinstance(x, jax.Array) else 0
            return asarray(x, *args, **kwargs)

        def on_send(x, *args, **kwargs):
            if isinstance(x, np.ndarray):
                traffic.steps.append("send")
                traffic.sent.append(x)
            return device_put(x, *args, **kwargs)

        def on_dispatch(*args):
            traffic.steps.append("dispatch")
            return dispatch(*args)

        with monkeypatch.context() as patch:
            patch.setattr(np, "asarray", on_fetch)
            patch.setattr(jax, "device_put", on_send)
            patch.setattr(jax.stages.Compiled, "__call__", on_dispatch)
            return call(), traffic

    return watched


@pytest.fixture
def narrow_batches(monkeypatch):
    """As if jobs of some thousand items were long."""
    monkeypatch.setattr(sizes, "_ACCELERATOR_BATCH_BYTES", (1, 2**16))
    monkeypatch.setattr(sizes, "_MAX_ACCELERATOR_BATCH_WORK", 2**18)


def norm(row, weights):
    return jnp.sqrt(row**2 @ jnp.exp(weights))


ROWS, WEIGHTS = np.random.default_rng(0).normal(size=(50_001, 8)), np.linspace(-1, 1, 8)
NORMS = np.sqrt(ROWS**2 @ np.exp(WEIGHTS))


def countdown(x):
    return jax.lax.while_loop(lambda x: x > 0, lambda x: x - 1, x)


@pytest.mark.slow
def test_a_short_job_is_one_dispatch_and_no_transfer(watch, compilations, accelerators):
    rows, weights = jnp.asarray(ROWS), jnp.asarray(WEIGHTS)
    jax.clear_caches()  # so that any other operation would show as a compilation
    compilations.clear()
    with jax.transfer_guard("disallow"):
        found, traffic = watch(lambda: jaxrig.map(norm, rows, args=(weights,)))
    assert (traffic, len(compilations)) == (Traffic(["dispatch"]), 1)
    assert (found.devices(), found.committed) == (set(accelerators), False)
    assert jaxrig.explain(norm, rows, args=(weights,)).route == "direct"
    np.testing.assert_allclose(found, NORMS)


@pytest.mark.slow
def test_replicates_are_counted_out_on_the_device(watch):
    key = jax.random.key(1)
    found, traffic = watch(lambda: jaxrig.replicate(jax.random.normal, 50_000, key=key))
    assert traffic == Traffic(["dispatch"])
    expected = [jax.random.normal(jax.random.fold_in(key, i)) for i in (0, 7, 49_999)]
    np.testing.assert_allclose(np.asarray(found)[[0, 7, 49_999]], expected)


@on_one_and_two
@pytest.mark.usefixtures("narrow_batches")
def test_a_long_job_stays_on_the_devices(watch, backend, accelerators):
    rows, weights = jnp.asarray(ROWS), jnp.asarray(WEIGHTS)
    found, traffic = watch(lambda: jaxrig.map(norm, rows, args=(weights,), backend=backend))
    assert (traffic.sent, traffic.fetched) == ([], 0)
    assert 20 < traffic.dispatches < 60
    assert (found.devices(), found.committed) == ({accelerators[0]}, False)
    np.testing.assert_allclose(found, NORMS)


def test_host_items_go_in_pieces_in_their_own_dtype_and_ahead_of_the_work(watch, monkeypatch):
    monkeypatch.setattr(sizes, "PIECE_BYTES", 2**16)
    counts = np.random.default_rng(0).integers(0, 999, (2**15, 8), np.uint16)
    found, traffic = watch(lambda: jaxrig.map(lambda x: jnp.sqrt(x.astype(float)).sum(), counts))
    assert [(x.dtype, x.nbytes) for x in traffic.sent] == [(np.uint16, 2**16)] * 8
    assert traffic.steps == ["send", *["send", "dispatch"] * 7, "dispatch"]
    assert traffic.fetched == 0
    np.testing.assert_allclose(found, np.sqrt(counts.astype(float)).sum(1))


def test_a_loop_gets_one_wide_batch_from_several_pieces(watch, monkeypatch):
    monkeypatch.setattr(sizes, "PIECE_BYTES", 2**16)
    found, traffic = watch(lambda: jaxrig.map(countdown, np.full(2**15, 2.5)))
    assert traffic.steps == ["send"] * 4 + ["dispatch"]
    np.testing.assert_array_equal(found, -0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("sets", "points"), [(300, 300), (5, 200_000)])
def test_fit_many_leaves_its_data_on_the_device(watch, sets, points):
    x, slopes = np.linspace(0, 1, points), np.linspace(1, 2, sets)
    ys = jnp.asarray(np.outer(slopes, x))
    fits, traffic = watch(lambda: jaxrig.fit_many(lambda p, x: p * x, x, ys, 1.0, sigma=1.0))
    assert traffic.dispatches == 1
    assert traffic.fetched + sum(x.nbytes for x in traffic.sent) < x.nbytes + ys.nbytes / 10
    np.testing.assert_allclose(fits.params, slopes)
    np.testing.assert_allclose(fits[3].params, slopes[3])


@pytest.mark.slow
def test_what_follows_from_fits_whose_data_stayed_on_the_device():
    x, counts = np.linspace(1, 2, 20), np.random.default_rng(0).poisson(9, (5, 20)).astype(np.int16)
    ours, expected = (
        jaxrig.fit_many(lambda p, x: p * x, x, ys, 1.0, likelihood="poisson")
        for ys in (jnp.asarray(counts), counts)
    )
    for use in (
        lambda fits: fits[np.arange(5) > 2].params,
        lambda fits: fits[3].profile(0),
        lambda fits: fits[3].bootstrap(20, key=0, method="pairs").replicates,
    ):
        np.testing.assert_allclose(use(ours), use(expected))


def many_reductions(x):
    def along(axis):
        def each(names, x):
            return {name: getattr(jnp, name)(x, axis) for name in names.split()}

        running = [lax.cummax(x, axis), lax.cumsum(x, axis, True), lax.cumlogsumexp(x, axis)]
        whole = jnp.floor(jnp.nan_to_num(x, posinf=9) * 2).astype(np.int32)
        tests, exact = each("any all sum argmax", x > 1), each("sum max argmin cumsum", whole)
        floats = each("sum prod max min argmax argmin cumsum cumprod var nansum nanmax", x)
        return floats, running, tests, exact, jax.nn.logsumexp(x, axis)

    return along(0), along(1), x.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 4), (40, 2)])
def test_running_sums_beside_other_reductions_on_a_gpu(shape):
    xs = np.random.default_rng(0).normal(size=(4, *shape))
    found = jaxrig.map(many_reductions, xs, lowering="vmap")
    expected = jax.jit(jax.vmap(many_reductions))(jax.device_put(xs, hardware.host_devices()[0]))
    jax.tree.map(np.testing.assert_allclose, found, expected)


def test_running_sums_are_not_fused_with_other_reductions_for_a_gpu():
    def is_kept_apart(fn, *args):
        program = jaxrig.explain(fn, ROWS, args=args)._program
        target = lowering.CompileTarget("gpu", False, False, False)
        return "multi_output_fusion" in lowering.compiler_options(program, target).values()

    for running in (jnp.cumsum, jnp.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp):
        assert is_kept_apart(running)
    assert is_kept_apart(lambda x: lax.reduce_window(x, 0.0, lax.add, (3,), (1,), "same"))
    assert is_kept_apart(lambda x, weights: x * jnp.cumsum(weights), WEIGHTS)
    assert not is_kept_apart(norm, WEIGHTS)


def test_weakly_typed_items(backend):
    for options in ({}, {"backend": backend}):
        found = jaxrig.map(lambda x: x * np.float32(2), jnp.full(5, 1.5), **options)
        np.testing.assert_array_equal(found, np.full(5, 3, np.float32), strict=True)


def test_a_sum_leaves_its_data_on_the_device(watch):
    rows, weights = jnp.asarray(ROWS), jnp.asarray(WEIGHTS)
    found, traffic = watch(lambda: jaxrig.map_sum(norm, jaxrig.shard(rows), args=(weights,)))
    assert traffic.fetched == 0
    np.testing.assert_allclose(found, NORMS.sum())


@pytest.mark.slow
@on_one_and_two
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    length=st.sampled_from([0, 1, 2, 7, 131]),
    on_device=st.tuples(st.booleans(), st.booleans()),
    backend=st.sampled_from(["auto", "queue", "shard_map", "pmap"]),
    batch_size=st.sampled_from(["auto", 1, 5, 1000]),
)
def test_agrees_with_numpy(length, on_device, backend, batch_size):
    a, b = np.arange(3.0 * length).reshape(-1, 3), np.arange(length, dtype=np.int16)
    xs = [jnp.asarray(x) if is_there else x for x, is_there in zip((a, b), on_device, strict=True)]

    def fn(item):
        return item[0] * item[1], item[1] > 3, jax.random.key(item[1]), jnp.zeros(0)

    found = jaxrig.map(fn, tuple(xs), backend=backend, batch_size=batch_size)
    np.testing.assert_array_equal(found[0], a * b[:, None], strict=True)
    np.testing.assert_array_equal(found[1], b > 3, strict=True)
    np.testing.assert_array_equal(jax.random.key_data(found[2])[:, 1], b)
    assert found[3].shape == (length, 0)


@pytest.mark.parametrize("accelerators", [2], indirect=True)
@pytest.mark.slow
def test_items_that_lie_over_several_devices(watch, accelerators):
    mesh = jax.make_mesh((2,), ("rows",), devices=accelerators)
    rows = jax.device_put(ROWS[:50_000], jax.NamedSharding(mesh, jax.P("rows")))
    for devices in (None, 2, [accelerators[1]]):
        found, traffic = watch(lambda d=devices: jaxrig.map(norm, rows, args=(WEIGHTS,), devices=d))
        assert (traffic.fetched, found.devices()) == (0, {accelerators[0]})
        np.testing.assert_allclose(found, NORMS[:50_000])


@pytest.mark.parametrize("accelerators", [2], indirect=True)
@pytest.mark.parametrize(("fn", "backend"), [(jnp.exp, "shard_map"), (countdown, "queue")])
def test_batches_are_as_wide_as_can_be(fn, backend):
    plan = jaxrig.explain(fn, np.ones(2**20), devices=2)
    assert (plan.backend, plan.workers, plan.batch_size) == (backend, 2, 2**19)


def test_the_last_batch_is_not_mostly_padding(monkeypatch):
    monkeypatch.setattr(sizes, "PIECE_BYTES", 2**16)
    assert jaxrig.explain(jnp.exp, np.ones(2**13 + 1)).batch_size == 5 * 2**10


@pytest.mark.slow
def test_a_callback_is_batched_only_if_it_says_how():
    def calls(**how):
        seen = []
        negate = lambda x: seen.append(x) or -x  # noqa: E731
        fn = lambda x: jax.pure_callback(negate, jax.typeof(x), x, **how)  # noqa: E731
        np.testing.assert_array_equal(jaxrig.map(fn, np.arange(9.0)), -np.arange(9.0))
        return len(seen)

    assert (calls(), calls(vmap_method="expand_dims")) == (9, 1)
    fn = lambda x: jax.pure_callback(abs, jax.typeof(x), x, vmap_method="sequential")  # noqa: E731
    assert jaxrig.explain(fn, np.ones(999)).batch_size == 1  # or Ctrl-C would wait for them all


@pytest.mark.slow
def test_equinoxs_checks_do_not_stop_batching():
    fn = lambda x: equinox.error_if(x, x < 0, "negative")  # noqa: E731
    assert jaxrig.explain(fn, np.ones(999)).batch_size == 999
    rates = np.linspace(0.5, 3, 50)
    curves = jnp.exp(-np.outer(rates, np.linspace(0, 1, 9)))
    assert jaxrig.explain(decay_rate, curves).route == "direct"
    np.testing.assert_allclose(jaxrig.map(decay_rate, curves), rates, rtol=1e-8)
    np.testing.assert_allclose(jax.jit(lambda y: jaxrig.map(decay_rate, y))(curves), rates, 1e-8)


def test_working_memory_leaves_room_for_the_results(monkeypatch):
    monkeypatch.setattr("jaxrig._hardware.memory.free", lambda device: 6e9)
    plan = jaxrig.explain(lambda x: jnp.sin(x * jnp.arange(1000.0)), jnp.ones(700_000))
    assert plan.working_memory <= (6e9 - 5.6e9) / 2


def test_chunks_of_single_items_grow_with_the_speed():
    with jaxrig.timeline() as timeline:
        found = jaxrig.map(countdown, np.full(5000, 1.5), batch_size=1)
    lengths = [len(event.items) for event in timeline.events if event.kind == "compute"]
    assert lengths[0] == 1 < max(lengths)
    np.testing.assert_array_equal(found, -0.5)


@pytest.mark.slow
def test_the_memory_bound_holds():
    def fn(x):
        return jnp.sort(x * jnp.arange(10_000.0))[-1]

    xs = jnp.arange(100.0)
    assert jaxrig.explain(fn, xs).working_memory > 8e6
    plan = jaxrig.explain(fn, xs, max_memory="2MB")
    assert (plan.route, plan.working_memory <= 2e6) == ("chunks", True)
    np.testing.assert_array_equal(jaxrig.map(fn, xs, max_memory="2MB"), 9999 * xs)
    with pytest.raises(jaxrig.MemoryLimitError, match="One item needs"):
        jaxrig.map(fn, xs, max_memory="10kB")


@pytest.mark.parametrize("batch_size", ["auto", 1000])
def test_progress_and_the_timeline(capsys, batch_size):
    with jaxrig.timeline() as timeline:
        jaxrig.map(norm, ROWS, args=(WEIGHTS,), progress="norms", batch_size=batch_size)
    assert "norms: 100%" in capsys.readouterr().err
    done = [i for event in timeline.events if event.kind == "compute" for i in event.items]
    assert done == list(range(len(ROWS)))


@pytest.mark.parametrize("batch_size", ["auto", 2])
def test_debug_nans_names_the_item(batch_size):
    with jaxrig.override(debug_nans=True), pytest.raises(jaxrig.NanError) as caught:
        jaxrig.map(jnp.log, jnp.array([1.0, 2, 3, -1, 5]), batch_size=batch_size)
    assert caught.value.report.item == 3


def test_imap_computes_one_slice_at_a_time(watch):
    slices = jaxrig.imap(norm, jnp.asarray(ROWS), args=(WEIGHTS,), chunk_size=20_000)
    (rows, found), traffic = watch(lambda: next(slices))
    assert (rows, traffic.fetched) == (slice(0, 20_000), 0)
    np.testing.assert_allclose(np.concatenate([found, *(y for _, y in slices)]), NORMS)


@pytest.mark.usefixtures("narrow_batches")
def test_ctrl_c_stops_a_long_job_and_its_checkpoint_resumes(watch, monkeypatch, tmp_path):
    def run():
        return jaxrig.map(norm, rows, args=(WEIGHTS,), checkpoint=tmp_path)

    def interrupt_once(self, span, done):
        complete(self, span, done)
        if span.start <= 10_000 < span.stop:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            with self._changed:
                assert self._changed.wait_for(lambda: self.is_stopped, 60)

    rows, complete = jnp.asarray(ROWS), schedule.Schedule.complete
    batch = jaxrig.explain(norm, rows, args=(WEIGHTS,)).batch_size
    monkeypatch.setattr(sizes, "BRIEF_WORK", 0)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(schedule.Schedule, "complete", interrupt_once)
        run()
    signal.signal(signal.SIGINT, handler)
    with spot_checks.waived(if_=True):  # they would be counted too
        found, traffic = watch(run)
    saved = -(-len(ROWS) // batch) - (traffic.dispatches - 1)  # one is the prologue
    assert saved - (10_000 // batch + 1) in (0, 1)  # the next had been dispatched already
    np.testing.assert_allclose(found, NORMS)


@pytest.fixture
def no_platform_named(monkeypatch):
    monkeypatch.delitem(record.given, "platform")
    state.unapplied.cache_clear()
    yield
    monkeypatch.undo()
    state.unapplied.cache_clear()


@pytest.fixture
def no_generated_kernels():
    """On a real GPU a kernel would be taken, and hide the choice between XLA and the CPU."""
    with jaxrig.override(kernels="xla"):
        yield


def decay_rate(y):
    solver = optx.LevenbergMarquardt(rtol=1e-10, atol=1e-10)
    t = np.linspace(0, 1, 9)
    return optx.least_squares(lambda k, y: jnp.exp(-k * t) - y, solver, 1.0, y).value


def uses_cpu(*arguments, **options):
    return not hardware.is_accelerator(jaxrig.explain(*arguments, **options).devices[0])


@pytest.mark.usefixtures("no_platform_named")
@pytest.mark.slow
def test_loops_of_small_steps_go_to_the_cpu(accelerators):
    rates = np.linspace(0.5, 3, 50)
    curves = jnp.exp(-np.outer(rates, np.linspace(0, 1, 9)))
    plan = jaxrig.explain(decay_rate, curves)
    assert set(plan.devices) <= set(hardware.host_devices())
    assert "The CPU is used: fn is loops of small steps" in repr(plan)
    found = jaxrig.map(decay_rate, curves)
    assert (found.devices(), found.committed) == (set(accelerators), False)
    np.testing.assert_allclose(found, rates, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.usefixtures("no_platform_named", "no_generated_kernels")
@pytest.mark.parametrize("cores", [2, 16])
def test_the_choice_follows_what_was_measured_on_an_h100(problems, monkeypatch, cores):
    """There, 4,096 solver fits took 4.7 s and the CPU 0.14 s; a million small fits took 0.5 s."""
    monkeypatch.setitem(record.applied, "cores", record.applied["cores"]._replace(value=cores))
    assert uses_cpu(*problems.solver_fits())
    fit = lambda y: jaxrig.fit(problems.spectrum, problems.ENERGY, y, problems.TRUTH).params  # noqa: E731
    assert not uses_cpu(fit, np.broadcast_to(np.ones(128), (2**20, 128)))


@pytest.mark.slow
@pytest.mark.usefixtures("no_platform_named")
@pytest.mark.parametrize("adaptation", ["auto", "numpyro"])
def test_small_chains_go_to_the_cpu(caplog, adaptation):
    def model(y):
        numpyro.sample("y", Normal(numpyro.sample("mean", Normal(0, 100)), 1), obs=y)

    with jaxrig.override(log_level="debug"), jaxrig.timeline() as timeline:
        y = jnp.array([2.0, 4])
        posterior = jaxrig.sample(model, (y,), key=0, warmup=300, adaptation=adaptation)
    if adaptation == "numpyro":
        assert "The CPU is used" in caplog.messages[-1]
    else:
        assert {e.worker[:3] for e in timeline.events if len(e.items or ()) == 1} == {"cpu"}
    assert posterior.samples["mean"].mean() == pytest.approx(3, abs=0.1)


@pytest.mark.usefixtures("no_platform_named", "no_generated_kernels")
@pytest.mark.slow
def test_other_work_stays_on_the_accelerator():
    def power(x):
        return jax.lax.fori_loop(0, 100, lambda _, y: y @ y, x * jnp.eye(512)).sum()

    assert uses_cpu(countdown, np.ones(100))
    assert not uses_cpu(countdown, np.ones(2**24))  # enough items to pay for the launches
    assert not uses_cpu(power, np.ones(2))  # large steps
    assert not uses_cpu(jnp.exp, np.ones(100))  # no loop


@pytest.mark.usefixtures("no_platform_named", "no_generated_kernels")
def test_named_devices_are_kept(accelerators):
    assert not uses_cpu(countdown, np.ones(100), devices=1)
    with jax.default_device(accelerators[0]):
        assert not uses_cpu(countdown, np.ones(100))


@pytest.mark.usefixtures("no_generated_kernels")
def test_a_named_platform_is_kept():
    assert not uses_cpu(countdown, np.ones(100))


@pytest.mark.gpu
@pytest.mark.usefixtures("no_platform_named", "with_triton")
def test_loops_that_make_a_kernel_stay_on_the_gpu():
    plan = jaxrig.explain(countdown, np.ones(100))
    assert (plan.lowering, plan.devices[0].platform) == ("triton", "gpu")


@pytest.mark.usefixtures("no_platform_named")
def test_what_only_the_accelerator_can_run_stays_there():
    def lower(context, x):
        if not hardware.is_accelerator(context.module_context.axis_context.device_assignment[0]):
            raise NotImplementedError("no rule for a CPU")
        return [x]

    special = Primitive("special")
    special.def_abstract_eval(lambda x: x)
    jax.interpreters.batching.defvectorized(special)
    jax.interpreters.mlir.register_lowering(special, lower)
    jax._src.dispatch.prim_requires_devices_during_lowering.add(special)
    assert not uses_cpu(lambda x: special.bind(countdown(x)), np.ones(100))
