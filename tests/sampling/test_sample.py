"""`sample` against published posteriors, exact ones, and a kernel that counts its steps."""

import dataclasses
import functools
import itertools
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import AIES, NUTS, SA, DiscreteHMCGibbs, init_to_value
from numpyro.infer.mcmc import MCMCKernel

import jaxrig
from jaxrig._sampling import numpyro_kernel, stepper

pytestmark = pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")

Y = np.random.default_rng(0).normal(1.0, 2.0, 50)
traces = []


def location(y, sigma=2.0):
    traces.append(None)
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    numpyro.deterministic("twice", 2 * mu)
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def assert_exact(posterior, y):
    variance = 1 / (1 / 10**2 + len(y) / 2**2)
    mu = posterior.samples["mu"]
    assert mu.mean() == pytest.approx(variance * y.sum() / 2**2, abs=0.15 * variance**0.5)
    assert mu.std() == pytest.approx(variance**0.5, rel=0.1)


class Counter(MCMCKernel):
    """Adds one to each site in each step, so it compiles at once and shows any lost step."""

    sample_field = "z"

    def __init__(self, model):
        self.model = model

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        given = self.model(*model_args, **model_kwargs) if init_params is None else init_params
        return Position(given)

    def sample(self, state, model_args, model_kwargs):
        return jax.tree.map(lambda x: x + 1, state)


class RandomStart(Counter):
    def init(self, rng_key, *_):
        return Position({"x": jax.random.uniform(rng_key)})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Position:
    z: dict


def count(model, *args, **options):
    options = {"key": 0, "warmup": 0, "draws": 1, "kernel": Counter} | options
    return jaxrig.sample(model, args, **options).samples


def from_zero(size=()):
    return {"x": np.zeros(size)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "efficiency"),
    [("eight_schools", 20), ("kidiq", 180), ("ar5", 110), ("garch", 27), ("mixture", 180)],
)
def test_posteriordb(problems, name, efficiency):
    reference = problems.posterior(name)
    posterior = jaxrig.sample(reference.model, kwargs=reference.data, key=0)
    assert reference.worst_error(posterior.samples) < 0.15
    assert all("divergence" in doubt for doubt in posterior.warnings)
    least = min(x["ess_bulk"].min() for x in posterior.summary(posterior.latent).values())
    assert 1000 * least / posterior.gradients > efficiency


@pytest.mark.slow
class TestOneCompiledModel:
    def test_it_finds_an_exact_posterior_without_a_warning(self):
        posterior = jaxrig.sample(location, (Y,), key=0)
        assert_exact(posterior, Y)
        assert posterior.warnings == ()
        assert {site: x.shape for site, x in posterior.samples.items()} == {
            "mu": (4, 1000),
            "twice": (4, 1000),
        }
        np.testing.assert_array_equal(posterior.samples["twice"], 2 * posterior.samples["mu"])
        assert 0.7 < posterior.stats["accept_prob"].mean() < 1
        assert not np.ptp(posterior.stats["step_size"], axis=1).any()

    @pytest.mark.cpu  # on a GPU, XLA computes the sites for each new number of draws
    def test_new_data_and_sizes_trace_no_kernel_and_compile_nothing(self, compilations):
        jaxrig.sample(location, (Y,), key=0, draws=4)
        compilations.clear()
        traces.clear()
        posterior = jaxrig.sample(location, (Y + 5,), key=1, draws=1500)
        assert (compilations, traces) == ([], [])
        assert_exact(posterior, Y + 5)

    @pytest.mark.cpu  # naming a GPU moves the chains there, where they round otherwise
    def test_a_chain_depends_on_its_number_and_not_on_the_run(self, tmp_path):
        run = functools.partial(jaxrig.sample, location, (Y,), key=3, draws=50)
        expected = run(chains=5).samples["mu"]
        assert len(np.unique(expected[:, 0])) == 5
        np.testing.assert_array_equal(run(chains=2, devices=1).samples["mu"], expected[:2])
        np.testing.assert_array_equal(run(chains=5, checkpoint=tmp_path).samples["mu"], expected)

    @pytest.mark.parametrize("convert", [list, pd.Series, lambda y: y.astype(">f8")])
    def test_data_as_people_hold_it(self, convert):
        run = functools.partial(jaxrig.sample, location, key=0, draws=5)
        np.testing.assert_array_equal(run([convert(Y)]).samples["mu"], run([Y]).samples["mu"])

    @pytest.mark.cpu
    def test_chains_run_on_several_workers(self):
        with jaxrig.timeline() as timeline:
            jaxrig.sample(location, (Y,), key=0, draws=10_000, devices=2)
        assert len({event.worker for event in timeline.events if event.kind == "compute"}) == 2

    def test_doubts_are_warned_of_at_the_callers_line(self):
        with pytest.warns(jaxrig.JaxrigWarning, match="effective sample size") as caught:
            jaxrig.sample(location, (Y,), key=0, draws=50)
        assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.slow
@pytest.mark.parametrize("key", [int, jax.random.key, jax.random.PRNGKey])
def test_a_chains_key_is_folded_from_its_number(key):
    found = count(from_zero, key=key(7), kernel=RandomStart)["x"][:, 0]
    keys = [jax.random.fold_in(jax.random.key(7), i) for i in range(4)]
    np.testing.assert_allclose(found, [jax.random.uniform(k) + 1 for k in keys])


@pytest.mark.slow
def test_sharded_data_and_harmless_nans():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        total = jaxrig.map_sum(lambda x, mu: dist.Normal(mu, 2.0).log_prob(x), y, args=(mu,))
        numpyro.factor("y", total)
        numpyro.deterministic("root", jax.numpy.sqrt(mu - 1.25))

    with jaxrig.override(debug_nans=True), jaxrig.timeline() as timeline:
        posterior = jaxrig.sample(model, (jaxrig.shard(Y, devices=2),), key=0, chains=2, warmup=200)
    assert_exact(posterior, Y)
    assert np.isnan(posterior.samples["root"]).any()
    assert len({event.worker for event in timeline.events if event.kind == "compute"}) == 1


@pytest.mark.slow
def test_a_gibbs_kernel_samples_discrete_sites():
    def model():
        numpyro.sample("x", dist.Normal(numpyro.sample("c", dist.Bernoulli(0.3)), 1))

    posterior = jaxrig.sample(model, key=0, kernel=lambda model: DiscreteHMCGibbs(NUTS(model)))
    assert np.mean(posterior.samples["c"]) == pytest.approx(0.3, abs=0.04)
    assert posterior.stats["diverging"].shape == (4, 1000)


@pytest.mark.slow
def test_an_ensembles_walkers_are_its_chains():
    posterior = jaxrig.sample(location, (Y,), key=0, kernel=AIES, chains=16)
    assert posterior.samples["twice"].shape == (16, 1000)
    assert_exact(posterior, Y)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(), (3000,)], ids=["roomy segments", "the least room"])
def test_no_step_is_lost_or_repeated(size, tmp_path):
    for warmup, draws in [(0, 1), (32, 32), (1, 64), (95, 210)]:
        for folder in (None, tmp_path / str(warmup)):
            found = count(from_zero, size, warmup=warmup, draws=draws, checkpoint=folder)["x"]
            assert found.shape == (4, draws, *size)
            assert (warmup + 1 + np.arange(draws)[:, None] == found.T).all()


def test_slow_steps_make_short_segments(monkeypatch):
    """On a clock that each step moves by a tenth of a second."""
    lengths, real = [], numpyro_kernel.parallel.map_pytree

    def slow_map(fn, items, args, **options):
        lengths.extend(args[1:])
        return real(fn, items, args, **options)

    monkeypatch.setattr(numpyro_kernel.parallel, "map_pytree", slow_map)
    clock = types.SimpleNamespace(monotonic=lambda: sum(lengths) / 10)
    monkeypatch.setattr(stepper, "time", clock)
    count(from_zero, draws=100)
    assert (max(lengths), sum(lengths)) == (5, 100)


def test_progress_counts_the_steps(capsys):
    count(from_zero, warmup=30, draws=70, progress="chains")
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("chains")
    assert "100/100" in last


def test_what_is_static_and_what_is_traced():
    seen = []

    def model(*args):
        seen.append([not isinstance(x, jax.Array) for x in args])
        return from_zero()

    count(model, 3, np.int64(3), True, "a", None, (2, 3), 1.0, np.float32(1), [1, 2], Y)
    assert seen[0] == [True] * 6 + [False] * 4


@pytest.mark.parametrize("kind", [types.SimpleNamespace, type("Plain", (), {})])
def test_an_object_is_read_anew_in_each_call_but_not_in_each_segment(kind):
    seen, options = [], kind()

    def model(options):
        seen.append(options.start)
        return {"x": np.array(options.start)}

    for options.start in (10.0, 20.0):
        assert count(model, options, draws=500)["x"][0, 0] == options.start + 1
    assert seen == [10] * 4 + [20] * 4


def spread():
    numpyro.sample("mu", dist.Normal().expand([2]))
    numpyro.sample("sigma", dist.HalfNormal())


def test_init_is_for_all_chains_or_for_each():
    found = count(spread, chains=3, init={"mu": [5, 6], "sigma": np.exp([1, 2, 3])})
    np.testing.assert_allclose(found["mu"][:, 0], [[6, 7]] * 3)
    np.testing.assert_allclose(found["sigma"][:, 0], [2, 3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("init", [{"mu": 5}, init_to_value(values={"mu": np.full(2, 5.0)})])
def test_sites_that_init_leaves_out_start_apart(init):
    found = count(spread, init=init)
    assert (found["mu"] == 6).all()
    assert len(np.unique(found["sigma"])) == 4


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"model": Y}, TypeError, "Pass the model function"),
        ({"model": lambda y: None}, ValueError, "no site to sample"),
        ({"model": lambda y: np.exp(numpyro.sample("a", dist.Normal()))}, TypeError, "jnp.exp"),
        (
            {
                "model": lambda y: (
                    np.unique(y),
                    numpyro.sample("a", dist.Norml()),
                )
            },
            AttributeError,
            "Norml",
        ),
        ({"args": Y}, TypeError, r"args=\(value,\)"),
        ({"args": (np.ma.masked_less(Y, 0),)}, ValueError, r"args\[0\] has \d+ masked"),
        ({"kwargs": {"sigma": np.array(["a"])}}, TypeError, r"kwargs\['sigma'\] holds text"),
        ({"kwargs": [1]}, TypeError, "must be a dict"),
        ({"key": 0.5}, TypeError, "int seed"),
        ({"adaptation": "numpy"}, ValueError, "Did you mean 'numpyro'"),
        ({"chains": 0}, ValueError, "chains=0"),
        ({"warmup": -1}, ValueError, "warmup=-1"),
        ({"draws": 1e3}, TypeError, "draws=1000.0"),
        ({"devices": 99}, ValueError, "devices=99"),
        ({"kernel": NUTS(location)}, TypeError, "a class such as NUTS"),
        ({"kernel": AIES, "chains": 5}, ValueError, "must be even"),
        ({"init": [1.0]}, TypeError, "starting values by site"),
        ({"init": {"muu": 1}}, ValueError, "Did you mean 'mu'"),
        ({"init": {"mu": [1, 2]}}, ValueError, r"has shape \(2,\).*\(4,\)"),
    ],
)
def test_bad_arguments(options, kind, words):
    with pytest.raises(kind, match=words):
        jaxrig.sample(**{"model": location, "args": (Y,), "key": 0} | options)


def test_it_refuses_to_be_traced():
    with pytest.raises(ValueError, match="sample cannot run under jit"):
        jax.jit(lambda y: jaxrig.sample(location, (y,), key=0))(Y)


@pytest.mark.slow
class TestCheckpoints:
    def test_a_rerun_computes_only_what_is_missing(self, tmp_path):
        count(from_zero, warmup=10, draws=60, checkpoint=tmp_path)
        with jaxrig.timeline() as timeline:
            found = count(from_zero, warmup=10, draws=80, checkpoint=tmp_path, devices=1)
        computed = sum(len(e.items) for e in timeline.events if e.kind == "compute")
        assert computed == 4 + 2 * 4  # the start and the first segment are checked besides
        np.testing.assert_array_equal(found["x"][3], np.arange(11, 91))

    def test_stored_folders_are_cut_at_the_same_steps_in_every_release(self, tmp_path):
        count(from_zero, (25,), draws=400, checkpoint=tmp_path)
        ends = [*range(0, 289, 32), 324, 364, 400]
        names = {f"steps-{start}-{stop}" for start, stop in itertools.pairwise(ends)}
        assert {path.name for path in tmp_path.iterdir()} == {"start", *names}

    def test_a_stored_checkpoint_opens(self, tmp_path):
        folder = shutil.copytree(Path(__file__).parent / "checkpoint_format_1", tmp_path / "run")
        found = count(from_zero, chains=1, warmup=2, draws=30, checkpoint=folder)
        np.testing.assert_array_equal(found["x"][0], np.arange(3, 33))
        assert len(list(folder.rglob("*.npz"))) == 2

    @pytest.mark.parametrize(
        "change", [{"key": 1}, {"chains": 2}, {"chains": 5}, {"kwargs": {"size": 2}}]
    )
    def test_another_runs_folder_is_refused_and_kept(self, tmp_path, change):
        count(from_zero, checkpoint=tmp_path)
        before = set(tmp_path.rglob("*.*"))
        with pytest.raises(jaxrig.CheckpointError, match="serves one model"):
            count(from_zero, checkpoint=tmp_path, **change)
        assert set(tmp_path.rglob("*.*")) == before


def first_draw(model, *args, **kwargs):
    found = jaxrig.sample(model, args, kwargs, key=0, chains=1, warmup=0, draws=1, kernel=SA)
    return found.samples["seen"][0, 0].tolist()


def seeing(values):
    numpyro.sample("x", dist.Normal())
    numpyro.deterministic("seen", jax.numpy.array(values))


@pytest.mark.slow
def test_dicts_keep_their_order():
    def model(columns, **more):
        seeing([*columns.values(), *more.values()])

    assert first_draw(model, {"z": 1.0, 0: 2.0}, b=3.0, a=4.0) == [1, 2, 3, 4]


@pytest.mark.slow
def test_data_that_hides_in_a_callable_is_read_again():
    class Template:
        def __call__(self):
            return self.level

        def model(self, template):
            seeing(self.level + template())

    one, other = Template(), Template()
    for one.level, other.level in (0.0, 0.0), (1.0, 0.0), (1.0, 2.0):
        assert first_draw(one.model, other) == one.level + other.level


START = {"level": 0.0}


def test_a_changed_global_is_seen(monkeypatch):
    def model():
        return {"x": numpyro.deterministic("level", jax.numpy.array(START["level"]).sum())}

    for level in (1.0, 2.0, np.array([1.0, 2.0]), np.array([2.0, 2.0])):
        monkeypatch.setitem(START, "level", level)
        assert count(model)["x"][0, 0] == np.sum(level) + 1
    level += 1
    assert count(model)["x"][0, 0] == 7


@pytest.mark.slow
def test_an_array_that_a_model_captured_is_read_again_and_compiles_nothing(compilations):
    y = Y.copy()

    def model():
        location(y)

    assert_exact(jaxrig.sample(model, key=0), y)
    compilations.clear()
    y += 5
    assert_exact(jaxrig.sample(model, key=0), y)
    assert compilations == []


def test_float32_is_warned_of():
    with jaxrig.override(x64=False), pytest.warns(jaxrig.JaxrigWarning) as caught:
        count(from_zero)
    assert "float32" in str(caught[0].message)


def test_draws_that_cannot_fit_are_refused_before_the_first_step(tmp_path):
    with pytest.raises(jaxrig.MemoryLimitError, match=r"need 32 TB"):
        count(from_zero, 10_000, draws=10**8, checkpoint=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["start"]


def test_an_ensemble_must_start_apart():
    with pytest.raises(ValueError, match="same for all walkers"):
        jaxrig.sample(location, (Y,), key=0, kernel=AIES, init={"mu": 1.0})
