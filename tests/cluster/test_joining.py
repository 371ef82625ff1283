import socket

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
