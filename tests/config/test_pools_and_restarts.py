"""Later workers get later settings, and nothing of jaxrig's holds back a restart."""

import pytest


def test_a_fork_server_that_was_used_before_configure(fresh):
    fresh("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def dtype():
            import jax
            return jax.numpy.ones(1).dtype.name

        def leave(when):
            when.wait()
            sys.exit(3)

        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["jax"])
            earlier = context.Process(target=leave, args=(told := context.Event(),))
            earlier.start()
            jaxrig.configure(platform="cpu")
            told.set()
            earlier.join()
            assert earlier.exitcode == 3
            with context.Pool(1) as pool:
                assert pool.apply(dtype) == "float64"
            jaxrig.configure(x64=False)
            with ProcessPoolExecutor(1, context) as pool:
                assert pool.submit(dtype).result() == "float32"
    """)


@pytest.mark.parametrize(
    "call",
    [
        "joblib.Parallel(2)([joblib.delayed(read)()])[0]",
        "loky.get_reusable_executor(1).submit(read).result()",
    ],
)
def test_a_kept_pool_is_replaced_only_after_a_change(fresh, call):
    pytest.importorskip("joblib")
    fresh(f"""
        import joblib
        from joblib.externals import loky

        def read():
            return os.environ.get("JAX_ENABLE_X64")

        assert {call} is None
        jaxrig.configure(platform="cpu")
        assert {call} == "1"
        pool = loky.reusable_executor._executor
        jaxrig.configure()
        assert {call} == "1" and loky.reusable_executor._executor is pool
    """)


def test_a_job_of_joblibs_that_is_running_goes_on(fresh):
    pytest.importorskip("joblib")
    fresh("""
        import joblib, time

        def read(_):
            time.sleep(0.05)
            return os.environ.get("JAX_ENABLE_X64")

        def job(count, **options):
            return joblib.Parallel(2, **options)(map(joblib.delayed(read), range(count)))

        running = job(20, return_as="generator")
        next(running)
        jaxrig.prefer(x64=True)
        assert job(2) == ["1", "1"]
        assert list(running) == [None] * 19
    """)


@pytest.mark.shares_programs
def test_results_and_caches_allow_a_restart_and_outlive_it(fresh):
    fresh("""
        import jax, jax.numpy as jnp, numpy as np
        jaxrig.configure(platform="cpu", cpu_devices=2)
        x, wide = np.linspace(0, 1, 1000), np.ones((20_000, 300))
        sines = jaxrig.map(jnp.sin, x)
        sums = [jaxrig.map_sum(lambda r: r * jnp.ones((100, 300)), wide[:n]) for n in (3, 20_000)]

        weight = jax.device_put(np.ones(500), jax.devices()[1])
        def weighted(t):
            return (t * weight).sum()
        jaxrig.map(weighted, x)
        with raises("1 live array is tied"):
            jaxrig.configure(cpu_devices=3)
        jaxrig.map(weighted, x)
        del weight

        assert jaxrig.configure(cpu_devices=3).cpu_devices == len(jax.devices()) == 3
        assert np.allclose(sines + 1, np.sin(x) + 1)
        assert [float(total.mean()) for total in sums] == [3, 20_000]
    """)
