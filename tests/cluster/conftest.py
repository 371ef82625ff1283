import socket
import textwrap

import pytest

PRELUDE = """
import time
import jax, jax.numpy as jnp, numpy as np
from numpy.testing import assert_allclose, assert_array_equal
rank = int(os.environ.get("RANK", -1))
"""


@pytest.fixture
def coordinator():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def cluster(fresh, coordinator):
    """Run code in real processes on loopback, each with its number of devices."""

    def run(code, devices=(1, 1), succeeds=True, **env):
        script = fresh.script(PRELUDE + textwrap.dedent(code))
        env |= {"JAXRIG_COORDINATOR": coordinator, "JAXRIG_NUM_PROCESSES": str(len(devices))}
        processes = [
            fresh.start(
                script, RANK=str(i), JAXRIG_PROCESS_ID=str(i), JAXRIG_CPU_DEVICES=str(n), **env
            )
            for i, n in enumerate(devices)
        ]
        try:
            outputs = [process.communicate(timeout=500) for process in processes]
        finally:
            for process in processes:
                process.kill()
        if succeeds:
            assert not any(p.returncode for p in processes), "\n".join(err for _, err in outputs)
        return outputs

    return run


@pytest.fixture
def launch(fresh):
    """Start `jaxrig run --processes`."""

    def start(code, count=2, flags=()):
        script = fresh.script(
            PRELUDE + "rank = jaxrig.settings().process_id\n" + textwrap.dedent(code)
        )
        return fresh.start(
            "-m", "jaxrig", "run", *flags, "--processes", count, script, "an argument"
        )

    return start
