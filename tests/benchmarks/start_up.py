"""What importing and configuring cost, and how the number of host devices changes it."""

import importlib
import json
import sys
import tempfile
import time

BACKENDS = ("queue", "shard_map")


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def start_stock():
    import jax

    return seconds(jax.devices)


def start_jaxrig():
    import jax  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: importlib.import_module("jaxrig").configure(cache_dir=folder))


def with_devices(count):
    import jax
    import numpy as np

    import jaxrig

    figures = [seconds(lambda: jaxrig.configure(cpu_devices=count, cache_dir="off"))]
    jax.jit(abs)(1.0)  # the compiler's own start-up is no part of this
    xs = np.ones((1024, 100))
    for backend in BACKENDS:
        call = lambda: jaxrig.map(jax.nn.logsumexp, xs, backend=backend)  # noqa: B023, E731
        with jaxrig.timeline() as timeline:
            call()
        compiling = sum(e.end - e.start for e in timeline.events if e.kind == "compile")
        figures += [compiling, min(seconds(call) for _ in range(5))]
    return figures


def measure(what):
    if what.isdecimal():
        return with_devices(int(what))
    if what == "import":
        return [seconds(lambda: importlib.import_module("jaxrig"))]
    return [{"stock": start_stock, "jaxrig": start_jaxrig}[what]()]


def main():
    import harness

    def milliseconds(what):
        figures = harness.medians(lambda: harness.in_fresh_process(__file__, what))
        return [round(1e3 * figure) for figure in figures]

    harness.print_header("step", "ms")
    harness.print_row("`import jaxrig`", *milliseconds("import"))
    harness.print_row("`jax.devices()`, after `import jax`", *milliseconds("stock"))
    harness.print_row(
        "`import jaxrig` and `configure()`, after `import jax`", *milliseconds("jaxrig")
    )
    calls = [f"{backend}, {call}" for backend in BACKENDS for call in ("compile", "warm")]
    harness.print_header("cpu_devices", "configure", *calls)
    for count in (2, 16, 64, 256):
        harness.print_row(count, *milliseconds(count))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main()
