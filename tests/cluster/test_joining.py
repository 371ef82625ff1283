import os
import socket
import sys
from types import SimpleNamespace

import pytest

import jaxrig
from jaxrig._config.cluster import launchers, sharing
from jaxrig._hardware import cpu


def test_the_launcher_divides_cores_marks_output_and_keeps_to_loopback(launch):
    with launch(
        """
        import ipaddress, psutil, subprocess
        assert sys.argv[1:] == ["an argument"] and __name__ == "__main__"
        assert not jaxrig.configure().x64
        assert jaxrig.map_sum(jnp.negative, [1.0, 2, 3]) == -6
        addresses = [a.ip for c in psutil.Process().net_connections() for a in (c.laddr, c.raddr) if a]
        assert len(addresses) > 3
        assert all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in addresses)
        print("cores", jaxrig.settings().cores, "é", end="")
        with raises("joined a cluster"):
            jaxrig.configure(cpu_devices=7, restart=True)
        with raises("can join only once"):
            jaxrig.configure(num_processes=9)
        if rank == 1:  # a child must not try to take its parent's place
            subprocess.run([sys.executable, "-c", "import jaxrig; assert jaxrig.configure().coordinator is None"], check=True)
        """,
        count=3,
        flags=("--cores", 4, "--no-x64"),
    ) as launcher:
        out, err = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, err
    lines = sorted(line for line in out.splitlines() if "cores" in line)
    assert lines == ["[0] cores 2 é", "[1] cores 1 é", "[2] cores 1 é"]


def test_auto_reads_slurms_variables(fresh, coordinator):
    host, port = coordinator.split(":")
    script = fresh.script(
        """
        found = jaxrig.configure(coordinator="auto")
        assert found.source("num_processes") == "SLURM"
        assert jaxrig.configure() == found
        print(found.coordinator, found.process_id, found.cores, jaxrig.map_sum(abs, [1, -2]))
        """
    )
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": host, "SLURM_NTASKS": "2"}
    processes = [
        fresh.start(script, **slurm, SLURM_PROCID=i, SLURM_LOCALID=i, JAX_COORDINATOR_PORT=port)
        for i in "01"
    ]
    outputs = [process.communicate(timeout=120) for process in processes]
    for i, (out, err) in enumerate(outputs):
        share = max(1, (cpu.core_budget()[0] + 1 - i) // 2)
        assert out.splitlines()[-1:] == [f"{coordinator} {i} {share} 3"], err


def test_what_cannot_join_is_told_why(fresh, coordinator):
    with socket.create_server(("127.0.0.1", 0)) as server:
        fresh(
            f"""
            import jax
            with raises("needs num_processes and process_id", "only coordinator"):
                jaxrig.configure(coordinator="{coordinator}")
            with raises("needs coordinator and num_processes"):
                jaxrig.configure(process_id=0)
            with raises("a host and a port"):
                jaxrig.configure(coordinator="localhost")
            with raises("neither SLURM nor Open MPI"):
                jaxrig.configure(coordinator="auto")
            with raises("numbered from 0"):
                jaxrig.configure(coordinator="{coordinator}", num_processes=2, process_id=2)
            with raises("did not answer within cluster_timeout=1"):
                jaxrig.configure(coordinator="{coordinator}", num_processes=2, process_id=1, cluster_timeout=1)
            with raises("Choose another port"):
                jaxrig.configure(coordinator="127.0.0.1:{server.getsockname()[1]}", num_processes=2, process_id=0)

            os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_NODELIST="127.0.0.1", SLURM_NTASKS="2", SLURM_PROCID="0", SLURM_LOCALID="0")
            assert jaxrig.configure().coordinator is None and not jax.distributed.is_initialized()
            with raises("JAX has started already"):
                jaxrig.configure(coordinator="{coordinator}", num_processes=1, process_id=0)
            assert len(jaxrig.shard([1, 2, 3], per_process=True)) == 3
            """
        )


def test_a_given_coordinator_takes_the_numbers_from_open_mpi(fresh, coordinator):
    script = fresh.script("print(jaxrig.configure().process_id, jaxrig.map_sum(abs, [1, -2]))")
    env = {"JAXRIG_COORDINATOR": coordinator, "OMPI_COMM_WORLD_SIZE": "2"}
    processes = [
        fresh.start(script, **env, OMPI_COMM_WORLD_RANK=i, OMPI_COMM_WORLD_LOCAL_RANK=i)
        for i in "01"
    ]
    for i, (out, err) in enumerate([process.communicate(timeout=120) for process in processes]):
        assert out.splitlines()[-1:] == [f"{i} 3"], err


MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
SLURM = {
    "SLURM_NTASKS": "9",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (MPI | {"PMIX_NAMESPACE": "prterun-gpu-07-4242@1"}, "gpu-07"),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "15315.0;tcp://192.0.2.1,192.0.2.2:34911"}, "192.0.2.1"),
        (
            MPI | {"OMPI_MCA_orte_hnp_uri": "15315.0;tcp6://[2001:db8::1,fe80::1]:1"},
            "[2001:db8::1]",
        ),
        (SLURM | {"SLURM_STEP_NODELIST": "node7"}, "127.0.0.1"),
        (SLURM | {"SLURM_STEP_NODELIST": "node7,gpu[1-2]"}, "node7"),
        (SLURM | {"SLURM_STEP_NODELIST": "node[007,009-011],gpu1"}, "node007"),
        (SLURM | {"SLURM_STEP_NODELIST": "r[2-3]n[05-06]"}, "r2n05"),
    ],
)
def test_what_the_launchers_variables_mean(monkeypatch, variables, host):
    """It connects to nothing."""
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(os, "environ", variables | {"JAX_COORDINATOR_PORT": "tcp://a.service:80"})
    launch = launchers.find()
    found, _, port = launch.coordinator().rpartition(":")
    assert (found, *launch[1:4]) == (host, 4, 3, 1)
    assert 61440 <= int(port) < 65536


def test_open_mpi_5_asks_mpi4py_or_else_the_user(monkeypatch):
    monkeypatch.setattr(os, "environ", MPI | {"PMIX_NAMESPACE": "unknown"})
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(jaxrig.ConfigError, match="Install mpi4py, or set coordinator"):
        launchers.find().coordinator()
    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(bcast=lambda host: "first"))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(__spec__="mpi4py", MPI=mpi))
    assert launchers.find().coordinator().startswith("first:")


@pytest.mark.parametrize(
    ("count", "sharers", "gpus"),
    [
        (4, 1, [None]),
        (4, 2, [[0, 1], [2, 3]]),
        (4, 3, [[0], [1], [2]]),
        (2, 4, [[0], [1], [0], [1]]),
        (1, 2, [[0], [0]]),
        (0, 2, [[0], [1]]),
    ],
)
def test_tasks_divide_the_gpus_that_they_all_see(count, sharers, gpus):
    assert [
        sharing.own_gpus(count, sharing.Place(i, sharers), None) for i in range(sharers)
    ] == gpus


@pytest.mark.parametrize(
    ("setup", "gpus"),
    [
        ("CUDA_VISIBLE_DEVICES='0,1,2,3'", ["0,1", "2,3"]),
        ("CUDA_VISIBLE_DEVICES=['0,1', '2,3'][rank]", ["all", "all"]),
        ("CUDA_VISIBLE_DEVICES='0,1', SLURM_STEP_GPUS=['0,1', '2,3'][rank]", ["all", "all"]),
        ("CUDA_VISIBLE_DEVICES='0,1', JAX_LOCAL_DEVICE_IDS=str(1 - rank)", ["1", "0"]),
        ("CUDA_VISIBLE_DEVICES=str(rank), JAXRIG_LOCAL_PROCESS_ID=str(rank)", ["0", "0"]),
        ("JAXRIG_LOCAL_PROCESS_ID=str(rank + 2)", ["2", "3"]),
    ],
)
def test_each_task_is_bound_to_gpus_that_it_can_see(cluster, setup, gpus):
    outputs = cluster(f"""
        os.environ.update(SLURM_STEP_NODELIST="a", SLURM_NTASKS="2", SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), {setup})
        del os.environ["JAXRIG_NUM_PROCESSES"], os.environ["JAXRIG_PROCESS_ID"]
        jaxrig.configure(platform="cpu")
        print(jax.config.values["jax_cuda_visible_devices"])
    """)
    assert [out.splitlines()[-1] for out, _ in outputs] == gpus


def test_a_proxy_is_not_asked_for_the_coordinator(cluster):
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # it never answers
        outputs = cluster(
            """
            jaxrig.configure(cluster_timeout=20)
            assert jaxrig.map_sum(abs, [1, -2]) == 3 and os.environ["no_grpc_proxy"] == "elsewhere"
            """,
            http_proxy=f"http://127.0.0.1:{proxy.getsockname()[1]}",
            no_grpc_proxy="elsewhere",
        )
    assert not any("proxy" in err for _, err in outputs)


def test_windows_is_told_that_it_has_no_cluster(fresh, coordinator):
    fresh.write("empty.py", "")
    fresh(f"""
        import io, contextlib
        from jaxrig import _cli
        from jaxrig._support import peers
        peers.sys = type("sys", (), dict(platform="win32"))
        with raises("cannot run on Windows"):
            jaxrig.configure(coordinator="{coordinator}", num_processes=2, process_id=0)
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            assert _cli.main(["run", "--processes", "2", "empty.py"])
        assert "cannot run on Windows" in printed.getvalue()
    """)
