"""JAX hangs in a fork of a process in which it was running, so jaxrig refuses to go on there."""

import pickle
import sys

import pytest

import jaxrig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")


@pytest.mark.parametrize("is_imported", [True, False])
def test_a_fork_raises_instead_of_hanging(fresh, is_imported):
    script = f"""
        import os, jax
        {"import jaxrig" if is_imported else ""}
        jax.numpy.ones(3).block_until_ready()
        if os.fork() == 0:
            import jaxrig
            for call in (jaxrig.configure, jaxrig.devices, lambda: jaxrig.map(abs, [1])):
                try:
                    call()
                except jaxrig.ConfigError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert fresh.python(fresh.write("forks.py", script)).stdout.count("'spawn'") == 3


def test_a_fork_before_jax_runs_is_fine(fresh):
    fresh("""
        if os.fork() == 0:
            os._exit(int(jaxrig.map(abs, [-7])[0]))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """)


@pytest.mark.slow
@pytest.mark.shares_programs
def test_every_entry_point_works_or_raises_in_a_fork(fresh):
    fresh("""
        import inspect, pickle, signal
        import jax.numpy as jnp, numpy as np, numpyro, numpyro.distributions as dist
        from jaxrig import compat, kernels

        jaxrig.configure()

        def line(p, x):
            return p[0] + p[1] * x

        def model(y):
            numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)

        x, y = np.arange(5.0), np.array([1.0, 3.1, 4.9, 7.2, 9.0])
        fit = jaxrig.fit(line, x, y, [0.0, 1.0], sigma=0.1)
        fits = jaxrig.fit_many(line, x, np.stack([y, y]), [0.0, 1.0], sigma=0.1)
        with warns_once("MAX_STEPS"):
            failed = jaxrig.fit(line, x, y, [0.0, 1.0], sigma=0.1, max_steps=1)
        unpickled = pickle.loads(pickle.dumps(fit))
        spread = jaxrig.bootstrap(jnp.mean, y, n=20, key=0)
        with warnings.catch_warnings(action="ignore"):
            posterior = jaxrig.sample(model, (y,), key=0, chains=2, warmup=20, draws=20)
        sharded, slices = jaxrig.shard(x), jaxrig.imap(jnp.sin, x, chunk_size=2)
        next(slices)
        fit.save("fit.npz")

        harmless = {"load", "load_ipython_extension", "override", "require", "settings", "timeline"}
        functions = [n for n in jaxrig.__all__ if inspect.isfunction(getattr(jaxrig, n))]
        refused = [f"jaxrig.{name}()" for name in functions if name not in harmless] + [
            "compat.curve_fit(lambda x, a: a * x, x, y)", "compat.get_parallel_number(1)",
            "kernels.chi2(x, y, 1.0)", "kernels.cstat(y, x)",
            "kernels.normal_equations(x[:, None], y, y)",
            "kernels.glm_loglike(x[:1], x[:, None], x, family='poisson')",
            "jaxrig.load('fit.npz', model=line)", "next(slices)", "sharded.gather()",
            "fit.predict()", "fit.band()", "fit.residuals", "fit.derive(sum)", "fit.profile(0)",
            "fit.contour(0, 1)", "fit.simulate(2, key=0)", "fit.bootstrap(2, key=0)",
            "fit.likelihood_ratio(fit, 2, key=0)", "fits.predict()", "unpickled.predict()",
            "spread.apply(jnp.sin)", "spread.interval(method='bca')",
            "posterior.log_likelihood()", "posterior.predict(key=0)", "posterior.save('p.npz')",
            "fit.converged", "fit.to_dict()", "fit.save('again.npz')",
        ]
        allowed = [
            "jaxrig.settings()", "str(jaxrig.load('fit.npz'))", "str(fit), str(fits), str(failed)",
            "fit.status == 0, fit.correlation, fit.aic, fit.bic",
            "str(fits[0])", "str(unpickled)", "str(spread), spread.interval(), spread.to_dict()",
            "str(posterior), posterior.to_dict()",
        ]

        def outcome(code):
            if os.fork() == 0:
                signal.alarm(10)
                try:
                    eval(code)
                except jaxrig.ConfigError as error:
                    os._exit(2 if "'spawn'" in str(error) else 3)
                except BaseException:
                    os._exit(3)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            return {0: "works", 2: "refused", 3: "failed"}.get(status, "hung")

        expected = dict.fromkeys(refused, "refused") | dict.fromkeys(allowed, "works")
        wrong = {code: found for code in expected if (found := outcome(code)) != expected[code]}
        assert len(functions) > 20 and not wrong, wrong
    """)


def test_public_functions_can_be_sent_to_spawned_workers():
    assert pickle.loads(pickle.dumps(jaxrig.map)) is jaxrig.map
