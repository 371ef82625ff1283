"""Every kind of change, through every public call: each must compute what the code says now."""

import dataclasses
import enum
import functools
import gc
import importlib
import os
import random
import sys
import types
import weakref

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental import io_callback
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from quick_kernel import sampled, sampled_many
from scipy import interpolate, stats

import jaxrig
from jaxrig._jaxpr import tracing
from jaxrig._jaxpr.reachability import changes
from jaxrig._jaxpr.reachability.walk import Walk

pytestmark = pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")

GAIN = 0.0
ONES = np.ones(2)
CHANGES = {}


def change(make):
    """`make` returns a function of x that gives gain * x, and one that sets the gain."""
    CHANGES[make.__name__] = make
    return make


def set_global(gain):
    global GAIN
    GAIN = gain


def times_gain(x):
    return GAIN * x


def setter(owner, name):
    return functools.partial(setattr, owner, name)


@change
def a_global():
    return times_gain, set_global


@change
def a_cell():
    gain = 0.0

    def put(value):
        nonlocal gain
        gain = value

    return lambda x: gain * x, put


@change
def a_default():
    def fn(x, gain=0.0):
        return gain * x

    return fn, lambda gain: setattr(fn, "__defaults__", (gain,))


@change
def a_keyword_default():
    def fn(x, *, gain=0.0):
        return gain * x

    return fn, lambda gain: fn.__kwdefaults__.update(gain=gain)


@change
def a_keyword_of_a_partial():
    fn = functools.partial(lambda x, gain: gain * x, gain=0.0)
    return fn, lambda gain: fn.keywords.update(gain=gain)


@change
def new_code():
    def fn(x):
        return x

    codes = {2: (lambda x: 2.0 * x).__code__, 3: (lambda x: 3.0 * x).__code__}
    return fn, lambda gain: setattr(fn, "__code__", codes[gain])


@change
def an_attribute_of_a_function():
    def fn(x):
        return fn.gain * x

    return fn, setter(fn, "gain")


def new_class():
    class Detector:
        gain = 0.0

        def __call__(self, x):
            return self.gain * x

        @property
        def factor(self):
            return self.gain

        @classmethod
        def scale(cls, x):
            return cls.gain * x

    return Detector


@change
def an_attribute():
    detector = new_class()()
    return detector, setter(detector, "gain")


@change
def an_inherited_attribute_behind_a_property():
    base = new_class()
    detector = type("Special", (base,), {})()
    return lambda x: detector.factor * x, setter(base, "gain")


@change
def a_class_method():
    kind = new_class()
    return kind.scale, setter(kind, "gain")


@change
def a_slot():
    detector = type("Slotted", (), {"__slots__": ("gain",)})()
    return lambda x: detector.gain * x, setter(detector, "gain")


@change
def an_attribute_by_a_computed_name():
    detector, parts = new_class()(), ("ga", "in")
    return lambda x: getattr(detector, "".join(parts)) * x, setter(detector, "gain")


@change
def a_field_that_a_library_reads():
    settings = dataclasses.make_dataclass("Settings", ["gain"])(0.0)
    return lambda x: dataclasses.astuple(settings)[0] * x, setter(settings, "gain")


@change
def a_namespace_in_a_list_in_a_dict():
    options = {"stages": [types.SimpleNamespace()]}
    return lambda x: options["stages"][0].gain * x, setter(options["stages"][0], "gain")


@change
def a_member_of_an_enum():
    members, chosen = enum.Enum("Gain", {"low": 2.0, "high": 3.0}), {}
    return lambda x: chosen[0].value * x, lambda gain: chosen.update({0: members(gain)})


@change
def an_attribute_of_a_module():
    module = types.ModuleType("calibration")
    return lambda x: module.gain * x, setter(module, "gain")


@change
def a_module_that_is_imported_inside():
    def fn(x):
        from lately_imported import gain

        return gain * x

    module = sys.modules["lately_imported"] = types.ModuleType("lately_imported")
    return fn, setter(module, "gain")


@change
def one_element_of_an_array():
    table = np.zeros((300, 400))[::2]
    return lambda x: table[77, 333] * x, functools.partial(table.__setitem__, (77, 333))


@change
def one_element_of_a_long_list():
    table = [0.0] * 5000
    return lambda x: table[4321] * x, functools.partial(table.__setitem__, 4321)


@change
def one_entry_of_a_large_dict():
    table = dict.fromkeys(range(5000), 0.0)
    return lambda x: table[4321] * x, functools.partial(table.__setitem__, 4321)


@change
def a_jax_array():
    held = [None]

    def put(gain):
        held[0] = None  # so that the next may take its address
        held[0] = jnp.array(gain)

    return lambda x: float(held[0]) * x, put


@change
def a_cell_of_a_frame():
    frame = pd.DataFrame({"gain": [0.0], "who": "day shift"})
    return lambda x: frame.gain[0] * x, functools.partial(frame.loc.__setitem__, (0, "gain"))


@change
def a_spline():
    spline = interpolate.CubicSpline([0, 1], [0.0, 0.0])
    return lambda x: float(spline(0)) * x, spline.c.fill


@change
def a_memoised_helper():
    gain = functools.cache(lambda: GAIN)
    return lambda x: gain() * x, lambda value: (set_global(value), gain.cache_clear())


@change
def the_environment():
    return (
        lambda x: float(os.environ["TEST_GAIN"]) * x,
        lambda gain: os.environ.update(TEST_GAIN=str(gain)),
    )


@change
def a_file():
    return lambda x: float(np.loadtxt("gain.txt")) * x, lambda gain: np.savetxt("gain.txt", [gain])


@change
def a_global_by_its_name():
    return lambda x: globals()["GAIN"] * x, set_global


@change
def a_global_under_jit():
    return jax.jit(times_gain), set_global


@change
def a_global_in_a_jitted_helper():
    helper = jax.jit(times_gain)
    return lambda x: helper(x), set_global


@change
def a_global_in_a_static_argument():
    apply = jax.jit(lambda fn, x: fn(x), static_argnums=0)
    return functools.partial(apply, times_gain), set_global


@change
def a_global_in_a_module_of_equinox():
    class Scale(eqx.Module):
        def __call__(self, x):
            return GAIN * x

    return eqx.filter_jit(Scale()), set_global


@change
def a_method_of_an_equinox_module():
    class Scale(eqx.Module):
        gain: jax.Array

        def apply(self, x):
            return self.gain * x

    held = {}
    return lambda x: held["fn"](x), lambda gain: held.update(fn=Scale(jnp.array(gain)).apply)


@change
def another_of_two_known_objects():
    kind = new_class()
    detectors = {2.0: kind(), 3.0: kind()}
    for gain, detector in detectors.items():
        detector.gain = gain
    held = {"all": [detector.__call__ for detector in detectors.values()]}
    return lambda x: held["now"](x), lambda gain: held.update(now=detectors[gain])


@change
def an_argument_of_a_jitted_partial():
    options = {}
    fn = jax.jit(functools.partial(lambda x, options: options["gain"] * x, options=options))
    return fn, functools.partial(options.__setitem__, "gain")


@change
def a_global_in_a_setter():
    class Stage:
        scale = property(lambda self: self.kept, lambda self, x: setattr(self, "kept", GAIN * x))

    def fn(x):
        (stage := Stage()).scale = x
        return stage.scale

    return fn, set_global


@change
def a_file_that_a_library_reads():
    return (
        lambda x: pd.read_fwf("gain.txt", header=None)[0][0] * x,
        lambda gain: np.savetxt("gain.txt", [gain]),
    )


def step(i, x):
    return GAIN * x


@change
def a_global_in_a_loop():
    return lambda x: jax.lax.fori_loop(0, 1, step, x), set_global


def scaled_square(p, fn):
    return (p - fn(1.0)) ** 2


def apply(x, fn):
    return fn(x)


# Each gives fn(1).
CALLS = {
    "map": lambda fn: jaxrig.map(fn, ONES)[0],
    "map args": lambda fn: jaxrig.map(apply, ONES, args=(fn,))[0],
    "a static field": lambda fn: jaxrig.map(apply, ONES, args=(jax.tree_util.Partial(fn),))[0],
    "imap": lambda fn: next(jaxrig.imap(fn, ONES))[1][0],
    "map_sum": lambda fn: jaxrig.map_sum(fn, ONES) / 2,
    "under grad": lambda fn: jax.grad(lambda x: jaxrig.map(fn, x)[0])(ONES)[0],
    "replicate": lambda fn: jaxrig.replicate(lambda key: fn(jnp.ceil(jax.random.uniform(key))), 2, key=0)[0],
    "fit": lambda fn: 1 / jaxrig.fit(lambda p, x: fn(p), None, ONES, 1.0).params,
    "fit_many": lambda fn: 1 / jaxrig.fit_many(lambda p, x: fn(p), None, ONES[None], 1.0).params[0],
    "minimize": lambda fn: jaxrig.minimize(scaled_square, 0.0, args=(fn,)).params,
    "derive": lambda fn: jaxrig.fit(lambda p, x: p, None, ONES, 1.0).derive(fn)[0],
    "bootstrap": lambda fn: jaxrig.bootstrap(lambda x: fn(x[0]), ONES, n=2, key=0).replicates[0],
    "sample": lambda fn: sampled(fn, 1.0),
    "sample args": lambda fn: sampled(apply, 1.0, fn),
    "sample_many": lambda fn: sampled_many(fn, ONES)[0],
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_a_call_computes_what_the_code_says_now(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_GAIN", "")
    for name, make in CHANGES.items():
        fn, put = make()
        for gain in (2.0, 3.0):
            put(gain)
            assert_allclose(CALLS[call](fn), gain, rtol=1e-6, err_msg=name)


UNFORESEEN = "the_environment", "a_file", "a_file_that_a_library_reads", "a_global_by_its_name"


@pytest.mark.parametrize("name", CHANGES)
def test_the_walk_finds_no_change_where_there_is_none(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_GAIN", "")
    fn, put = CHANGES[name]()
    put(2.0)
    first, second = (changes.state(Walk(fn)) for _ in range(2))
    assert first == second
    assert (first is None) == (name in UNFORESEEN)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_the_old_trace_serves(call):
    traces = []

    def fn(x):
        traces.append(None)
        return 2.0 * x

    CALLS[call](fn)
    traces.clear()
    assert_allclose(CALLS[call](fn), 2, rtol=1e-6)
    assert not traces


def decay(y, t, clearance):
    return -clearance / GAIN * y


def by_odeint(p, t):
    return odeint(decay, 1.0, t, p)


def swapped(t, y, clearance):
    return decay(y, t, clearance)


def by_diffrax(p, t):
    method = diffrax.ODETerm(swapped), diffrax.Tsit5()
    options = {"saveat": diffrax.SaveAt(ts=t), "adjoint": diffrax.ForwardMode()}
    return diffrax.diffeqsolve(*method, 0, 1, 0.1, 1.0, p, **options).ys


@pytest.mark.slow
@pytest.mark.parametrize("model", [by_odeint, by_diffrax])
def test_the_right_hand_side_of_an_ode_is_traced_again(model):
    t = np.linspace(0, 1, 3)
    set_global(1.0)
    jax.eval_shape(model, 1.0, t)  # JAX keeps this trace too
    assert changes.state(Walk(model)) is not None
    for gain in (2.0, 4.0):
        set_global(gain)
        assert_allclose(jaxrig.map(model, ONES, args=(t,))[0], np.exp(-t / gain), rtol=1e-5)


@pytest.mark.slow
def test_a_function_that_is_traced_at_every_call_is_compiled_once(compilations):
    def fn(x):
        return eqx.error_if(x, x < len(globals()) * 0, "negative")

    jaxrig.map(fn, ONES)
    compilations.clear()
    assert jaxrig.map(fn, ONES).tolist() == [1, 1]
    assert not compilations


@pytest.mark.slow
def test_a_custom_derivative_is_traced_again():
    helper, fn = jax.jit(times_gain), jax.custom_jvp(lambda p: p)
    fn.defjvp(lambda p, dp: (p[0], helper(dp[0])))
    for gain in (2.0, 3.0):
        set_global(gain)
        best = jaxrig.fit(lambda p, x: p, None, [1.0], 1.0, sigma=1)
        assert_allclose(best.derive(fn)[1], gain)


def with_derivative(kind, slope):
    """The identity, with another derivative."""
    fn = kind(lambda p: p)
    if kind is jax.custom_jvp:
        fn.defjvp(lambda p, dp: (p[0], slope(dp[0])))
    else:
        fn.defvjp(lambda p: (p, None), lambda _, dp: (slope(dp),))
    return fn


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
@pytest.mark.slow
def test_the_gradient_of_a_sum_follows_its_custom_rule(kind):
    def total(fn):
        return lambda p: jaxrig.map_sum(lambda x, p: x * fn(p), ONES[:1], args=(p,))

    fn = with_derivative(kind, jax.jit(times_gain))
    for gain in (2.0, 3.0):
        set_global(gain)
        assert jax.grad(total(fn))(1.0) == gain

    tables = np.ones(3), np.ones(3)
    old, new = (with_derivative(kind, lambda dp, t=t: dp * t.sum()) for t in tables)
    total(old)(1.0)
    tables[0][:] = 10
    assert jax.grad(total(new))(1.0) == 3


def test_constants_with_the_same_hash():
    laws = {}
    helper = jax.jit(lambda x: laws["now"](x))
    for laws["now"], right in (lambda x: x**-1, 1 / 2), (lambda x: x**-2, 1 / 4):
        assert jaxrig.map(lambda x: helper(x), [2.0])[0] == right


def test_functions_that_set_what_a_jitted_helper_reads():
    settings = {"gain": 1.0}
    helper = jax.jit(lambda x: settings["gain"] * x)

    def with_gain(x, gain):
        settings["gain"] = gain
        return helper(x)

    found = [jaxrig.map(functools.partial(with_gain, gain=g), ONES)[0] for g in (2.0, 2.0, 3.0)]
    assert found == [2, 2, 3]


def test_a_cache_that_is_cleared_and_refilled():
    cached = functools.cache(lambda: times_gain(1.0))
    set_global(2.0)
    assert jaxrig.map(lambda x: x * cached(), ONES)[0] == 2
    set_global(3.0)
    for right in 2, 3:
        assert cached() == jaxrig.map(lambda x: x * cached(), ONES)[0] == right
        cached.cache_clear()


@pytest.mark.slow
def test_a_fit_whose_callback_has_changed_is_refused():
    table = np.full(2, 2.0)
    like = jax.ShapeDtypeStruct(table.shape, float)
    fit = jaxrig.fit(lambda p, x: p * jax.pure_callback(table.copy, like), None, [5.0, 7.0], 1.0)
    table *= 1.1
    for call in fit.predict, fit.band, lambda: fit.profile(0), lambda: fit.bootstrap(2, key=0):
        with pytest.raises(ValueError, match="callback of this fit no longer gives"):
            call()
    table[:] = 2
    assert_allclose(fit.predict(), 6)


@pytest.mark.slow
def test_nuts_sees_a_change_in_a_jitted_helper():
    def model():
        numpyro.deterministic("gain", helper(1.0) + 0 * numpyro.sample("x", dist.Normal()))

    helper, posteriors = jax.jit(times_gain), []
    for gain in (2.0, 3.0):
        set_global(gain)
        posteriors.append(jaxrig.sample(model, key=0, chains=1, warmup=0, draws=1))
        assert posteriors[-1].samples["gain"] == gain
    with pytest.raises(ValueError, match="no longer computes"):
        posteriors[0].predict(key=0, return_sites="gain")


def test_a_model_in_an_installed_package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    source = (
        "import jax\ngain = 2.0\nhelper = jax.jit(lambda x: gain * x)\nfn = lambda x: helper(x)"
    )
    (folder / "installed_model.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("installed_model")
    for package.gain in (2.0, 3.0):
        assert jaxrig.map(package.fn, ONES)[0] == package.gain


def test_a_function_that_changes_what_it_reads_sees_that_at_the_next_call():
    queue, total, state = [3, 2, 1], np.zeros(()), {"gain": 0.0}

    def raise_gain():
        state["gain"] += 1
        return state["gain"]

    for advance in queue.pop, lambda: float(np.add(total, 1, out=total)), raise_gain:
        found = [jaxrig.map(lambda x, f=advance: x * f(), ONES)[0] for _ in range(3)]
        assert found == [1, 2, 3]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_an_array_that_is_edited_and_then_made_anew(shape):
    held = {"table": np.ones(shape)}
    helper = jax.jit(lambda x: (x * held["table"]).max())
    assert jaxrig.map(helper, ONES)[0] == jaxrig.map(lambda x: helper(x), ONES)[0] == 1
    held["table"] *= 2
    held["table"] = np.ones(shape)
    assert jaxrig.map(lambda x: -helper(x), ONES)[0] == -1


def test_a_callback_acts_on_the_object_of_this_call():
    @dataclasses.dataclass
    class Count:
        calls: int = 0

        def add(self):
            self.calls += 1

    def fn(x, count):
        io_callback(count.add, None)
        return x

    counts = [Count(), Count()]
    for count in counts:
        jaxrig.map(fn, ONES, args=(count,))
    jax.effects_barrier()
    assert counts == [Count(2)] * 2


def test_a_callback_in_a_jitted_helper_acts_on_the_present_object():
    held, logs = {}, [[], []]
    helper = jax.jit(lambda x: jax.debug.callback(held["log"].append, x) or x)
    for held["log"] in logs:
        jaxrig.map(lambda x: helper(x), ONES)
        jax.effects_barrier()
    assert list(map(len, logs)) == [len(ONES)] * 2


def test_arrays_of_earlier_revisions_are_let_go(monkeypatch):
    monkeypatch.setattr(tracing, "_MAX_STALE_BYTES", 3 * 2**20)
    monkeypatch.setattr(tracing, "_MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(jax, "clear_caches", lambda: helper.clear_cache())  # spare the other tests
    held, tables = {}, []
    helper = jax.jit(lambda x: jnp.dot(x * jnp.ones(2**17), held["table"]))
    for value in range(12):
        held["table"] = np.full(2**17, float(value))
        tables.append(weakref.ref(held["table"]))
        assert jaxrig.map(helper, ONES)[0] == value * 2**17
    gc.collect()
    assert sum(table() is not None for table in tables) <= 5


GENERATOR, SERIES = np.random.default_rng(0), pd.Series(np.arange(99.0))


@pytest.mark.parametrize(
    "draw",
    [
        GENERATOR.normal,
        lambda: GENERATOR.normal(size=3).mean(),
        lambda: np.random.normal(),
        lambda: np.random.default_rng().normal(),
        lambda: stats.norm.rvs(),
        lambda: random.random(),
        lambda: np.random.choice([-1.0, 1.0]),
        lambda series=SERIES: series.sample(3).mean(),
    ],
)
def test_draws_from_outside_jax_are_refused(draw):
    for call in (
        lambda: jaxrig.replicate(lambda key: draw(), 9, key=0),
        lambda: jaxrig.replicate(lambda key: jax.random.normal(key) + draw(), 9, key=0),
        lambda: jaxrig.map(lambda x: x + draw(), ONES),
        lambda: jaxrig.bootstrap(lambda x: x.mean() + draw(), ONES, n=9, key=0),
    ):
        with pytest.raises(ValueError, match=r"same draws.*jax\.random from a key"):
            call()


def test_other_ways_to_ignore_the_key():
    def drawn(call):
        return lambda key: call(lambda: GENERATOR.normal(), jax.ShapeDtypeStruct((), float))

    with pytest.raises(ValueError, match="ignores its key"):
        jaxrig.replicate(drawn(jax.pure_callback), 9, key=0)
    assert len(np.unique(jaxrig.replicate(drawn(io_callback), 9, key=0))) == 9
    assert jaxrig.replicate(lambda key: 1.0, 2, key=0).tolist() == [1, 1]
    seeded = jaxrig.map(lambda x: x * np.random.default_rng(0).normal(), ONES)
    assert_allclose(seeded, np.random.default_rng(0).normal())


def test_arrays_that_hold_pointers_are_compared_by_their_entries():
    table = pd.DataFrame({"name": ["a", "b"], "gain": [1.0, 2.0]}).to_records(index=False)
    words = np.array(["a", "b" * 40], np.dtypes.StringDType())
    traces = []

    def fn(x):
        traces.append(None)
        return x * table["gain"][0] * len(table["name"][0]) * len(words[0])

    assert jaxrig.map(fn, ONES)[0] == jaxrig.map(fn, ONES)[0] == 1
    assert len(traces) == 1
    table["gain"][0] = 2
    assert jaxrig.map(fn, ONES)[0] == 2
    table["name"][0] = "abc"
    assert jaxrig.map(fn, ONES)[0] == 6
    words[0] = "ab"
    assert jaxrig.map(fn, ONES)[0] == 12
