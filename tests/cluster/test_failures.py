import json
import re

import psutil
import pytest

pytestmark = pytest.mark.shares_programs


def test_disagreements_and_errors_reach_all(cluster):
    cluster(
        """
        jaxrig.configure()
        xs = np.arange(30.0)
        def disagree(*words):
            return raises("Processes 0 and 2 disagree", *words, kind=jaxrig.ClusterError)
        odd = rank == 2

        for call in jaxrig.map, jaxrig.map_sum:
            with disagree("x64"), jaxrig.override(x64=not odd):
                call(jnp.sin, xs)
            with disagree("the function"):
                call(jnp.cos if odd else jnp.sin, xs)
            with disagree("the items"):
                call(jnp.sin, np.where(xs == 17, odd, xs))
            with disagree("args"):
                call(jnp.add, xs, args=(float(odd),))
            with raises("unequal length", kind=ValueError):
                call(jnp.sin, [[1], [2, 3]] if odd else xs)

            def refuse(x):
                if x == 29:
                    raise RuntimeError("the last is refused")
                return x
            with raises("the last is refused", kind=jax.errors.JaxRuntimeError):
                call(lambda x: jax.pure_callback(refuse, jax.typeof(x), x), xs)

            try:
                with jaxrig.override(debug_nans=True):
                    call(lambda x: jnp.log(27.5 - x), xs)
                raise AssertionError("nothing was raised")
            except jaxrig.NanError as error:
                assert (error.report.item, error.report.primitive) == (28, "log")

        gain, seen = 1.0 + odd, []
        def scaled(x):
            seen.append(rank)
            return gain * x
        scaling = lambda x: jax.pure_callback(scaled, jax.typeof(x), x)
        with disagree("on gain, which a callback reads"):
            jaxrig.map(scaling, xs)
        gain = 3.0
        for _ in range(2):
            assert_allclose(jaxrig.map(scaling, xs), 3 * xs)

        with disagree("which call"):
            (jaxrig.map_sum if odd else jaxrig.map)(jnp.sin, xs)
        with disagree("the key"):
            jaxrig.replicate(jax.random.normal, 3, key=int(odd))
        with disagree("the items"):
            jaxrig.shard(xs + odd)
        with disagree("the items"):
            jaxrig.shard(xs[:, None] if odd else xs, per_process=True)

        class Refusal(Exception):
            pass
        def untraceable(x):
            if odd:
                raise Refusal("not here")
            return x
        with raises("not here", kind=Refusal):
            jaxrig.map(untraceable, xs)

        assert_allclose(jaxrig.map(jnp.sin, xs), np.sin(xs))
        if not odd:
            with raises("Process 2 has ended", "devices='local'", kind=jaxrig.ClusterError):
                jaxrig.map(jnp.sin, xs)
        """,
        devices=(1, 1, 1),
    )


def test_a_failure_stops_the_others_in_mid_share(cluster):
    outputs = cluster(
        """
        jaxrig.configure(cores=1)
        seen = []
        def work(x):
            assert rank == 0, "broken"
            seen.append(x)
            time.sleep(0.05)
            return x
        with raises("broken", kind=Exception):
            jaxrig.map(lambda x: jax.pure_callback(work, jax.typeof(x), x), np.arange(4000.0))
        print(len(seen))
        """
    )
    assert int(outputs[0][0].split()[-1]) < 1000


def test_a_process_that_is_later_than_gloo_would_wait(cluster):
    """Gloo's first collective gives up after 30 s, and heartbeats after `cluster_timeout`."""
    cluster(
        """
        jaxrig.configure(cluster_timeout=20)
        def work(x):
            time.sleep(33 if x == 1 else 0)
            return x
        found = jaxrig.map(lambda x: jax.pure_callback(work, jax.typeof(x), x), [0.0, 1.0])
        assert_array_equal(found, [0, 1])
        """
    )


def test_a_killed_run_is_finished_by_another_number_of_processes(launch, fresh):
    code = """
        import signal
        jaxrig.configure()
        def work(x):
            print("computed", int(x))
            time.sleep(0.1)
            if rank == 1 and len(os.listdir("saved")) > 5 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return 2 * x
        found = jaxrig.map(lambda x: jax.pure_callback(work, jax.typeof(x), x), np.arange(150.0), checkpoint="saved")
        assert_array_equal(found, 2 * np.arange(150))
        print("finished")
        """
    # With more cores it would be over before enough had been saved for the kill.
    with launch(code, 2, ["--cores=2"]) as first:
        assert "process 1 was killed by signal 9" in first.communicate(timeout=120)[1]
    assert first.returncode == 137
    with launch(code, 3) as second:
        out, err = second.communicate(timeout=120)
    assert out.count("finished") == 3, err
    assert 0 < out.count("computed") < 150
    assert json.loads((fresh.folder / "saved/jaxrig-checkpoint.json").read_text())["format"] == 1


def test_a_checkpoint_must_be_shared(cluster):
    cluster(
        """
        jaxrig.configure()
        with raises("not the same folder in every process", kind=jaxrig.CheckpointError):
            jaxrig.map(jnp.sin, np.arange(4.0), checkpoint=f"saved-{rank}")
        """
    )


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os._exit(3)", "1 / 0"])
def test_when_one_dies_the_launcher_ends_the_rest(launch, ending):
    with launch(
        f"""
        import subprocess
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        print("pid", os.getpid(), "pid", child.pid)
        jaxrig.map(jnp.sin, [1.0])
        if rank == 1:
            {ending}
        time.sleep(200)
        """
    ) as launcher:
        out, err = launcher.communicate(timeout=100)
    assert launcher.returncode == (1 if ending == "1 / 0" else 3), err
    assert "jaxrig: process 1 exited" in err
    assert_all_end(list(map(int, re.findall(r"pid (\d+)", out))), 4)


def test_a_killed_launcher_leaves_no_orphan(launch):
    with launch("print(os.getpid()); time.sleep(200)") as launcher:
        pids = [int(launcher.stdout.readline().split()[1]) for _ in range(2)]
        launcher.kill()
    assert_all_end(pids, 2)


def assert_all_end(pids, count):
    assert len(pids) == count
    _, alive = psutil.wait_procs([psutil.Process(p) for p in pids if psutil.pid_exists(p)], 3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
