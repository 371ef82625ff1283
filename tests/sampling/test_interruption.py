import contextlib
import signal
import time
import zipfile

import pytest

from jaxrig._support import atomic

SCRIPT = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jaxrig.configure(platform="cpu", cpu_devices=2)
    import numpy as np, numpyro, numpyro.distributions as dist

    def model():
        numpyro.sample("x", dist.Normal())

    def run(draws=1000, **options):
        return jaxrig.sample(model, key=0, draws=draws, **options).samples["x"]
"""


def test_a_run_that_is_interrupted_and_then_killed_resumes_to_the_same_draws(fresh):
    script = fresh.script(
        SCRIPT
        + """
    with raises(kind=KeyboardInterrupt):
        run(draws=10**8, thin=10**4, checkpoint="run")
    print("interrupted", flush=True)
    run(draws=10**8, thin=10**4, checkpoint="run")
    """
    )
    with fresh.start(script) as process:
        try:
            for segments, ending in ((3, signal.SIGINT), (4, signal.SIGKILL)):
                segments += len(list(fresh.folder.glob("run/chains-*")))
                while len(list(fresh.folder.glob("run/chains-*"))) < segments:
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.01)
                process.send_signal(ending)
            assert process.wait() == -signal.SIGKILL
            assert process.stdout.read() == "interrupted\n"
        finally:
            process.kill()
    fresh(
        SCRIPT
        + """
    assert np.array_equal(run(checkpoint="run", devices=1), run())
    """
    )


def test_ctrl_c_in_the_middle_of_an_archive_stays_an_interrupt(tmp_path):
    opened = []

    def write():
        with atomic.replacing(tmp_path / "a.npz") as file, zipfile.ZipFile(file, "w") as archive:
            opened.extend([archive, archive.open("member", "w")])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert not list(tmp_path.iterdir())
    with contextlib.suppress(ValueError):
        opened[1].close()
    opened[0].fp = None  # or it would try to close again when it is collected
