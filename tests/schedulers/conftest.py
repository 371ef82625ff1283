"""Jobs under a real `mpirun` and a real SLURM of one node. `make scheduler-check` runs them."""

import json
import socket
import subprocess
import sys

import pytest

JOB = """
    import json, time
    import jax, numpy as np
    from jaxrig._hardware.memory import host_free

    found = jaxrig.configure(platform="cpu")
    squares = jaxrig.map(lambda x: x**2, np.arange(1000.0), checkpoint="run")
    assert (squares == np.arange(1000.0) ** 2).all()
    own = jaxrig.shard(np.ones(3 + (found.process_id or 0)), per_process=True)
    report = found.to_dict() | {
        "launcher": found.source("num_processes"),
        "total": float(jaxrig.map_sum(abs, own)),
        "gpus": jax.config.values["jax_cuda_visible_devices"],
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "free": host_free(),
    }
    if found.process_id == 0:
        time.sleep(2)  # the other has finished by then
    with open(f"report-{found.process_id}.json", "w") as file:
        json.dump(report, file)
"""


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit(
            "These start daemons that would listen on the network: use make scheduler-check."
        )


@pytest.fixture
def job(fresh):
    """Run the job under a launcher's words, and return each process's report."""

    def run(*words, **env):
        command = [*map(str, words), sys.executable, fresh.script(JOB)]
        done = subprocess.run(
            command,
            env=fresh.env | env,
            cwd=fresh.folder,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(path.read_text()) for path in sorted(fresh.folder.glob("report-*"))]

    return run
