"""A process may be any time late to start or to finish.

JAX's own limits are minutes, so they are shortened here. `FULL_WAITS=1` sits the real ones out.
"""

import os

import pytest

IS_FULL = bool(os.environ.get("FULL_WAITS"))
pytestmark = pytest.mark.timeout(600)

SHORTEN_SHUTDOWN = """
        import functools
        from jaxlib import _jax
        _jax.get_distributed_runtime_client = functools.partial(_jax.get_distributed_runtime_client, shutdown_timeout=1)
"""


@pytest.mark.parametrize("last", [0, 1])
def test_one_works_on_after_the_other_has_finished(cluster, fresh, last):
    cluster(
        ("" if IS_FULL else SHORTEN_SHUTDOWN)
        + f"""
        jaxrig.configure()
        total = jaxrig.map_sum(abs, [1, -2])
        if rank == {last}:
            time.sleep({340 if IS_FULL else 4})
            np.save("total.npy", total)
        """
    )
    assert (fresh.folder / "total.npy").exists()


def test_one_that_has_finished_does_not_wait_for_one_that_is_killed(cluster):
    outputs = cluster(
        """
        jaxrig.configure(cluster_timeout=5)
        if rank == 1:
            time.sleep(1)
            os.kill(os.getpid(), 9)
        """,
        succeeds=False,
    )
    assert "heartbeat" in outputs[0][1]


def test_no_backend_starts_until_all_are_ready_to(launch):
    with launch(f"""
        from jaxlib import xla_client
        make = xla_client.make_cpu_client
        def make_if_both_are_ready(**options):
            assert {IS_FULL} or os.path.exists("ready")
            return make(**options)
        xla_client.make_cpu_client = make_if_both_are_ready
        if rank == 1:
            time.sleep({140 if IS_FULL else 3})
            open("ready", "w").close()
        assert jnp.ones(2).sum() == 2 and jaxrig.map_sum(abs, [1, -2]) == 3
    """) as launcher:
        _, err = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, err


def test_one_that_never_starts_jax_is_named(launch):
    with launch("""
        if rank == 0:
            with raises("Process 1 has ended", kind=jaxrig.ClusterError):
                jaxrig.configure()
    """) as launcher:
        _, err = launcher.communicate(timeout=100)
    assert launcher.returncode == 0, err
