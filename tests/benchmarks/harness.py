"""Runs each measurement in a fresh process, and prints tables in Markdown."""

import json
import os
import statistics
import subprocess
import sys
import time

ROUNDS = 3


def in_fresh_process(script, *words, timeout=None, **variables):
    """What the script prints as JSON when it is given `--measure` and these words."""
    ours = ("JAX", "_JAXRIG", "XLA_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= variables
    command = [sys.executable, "-B", script, "--measure", *map(str, words)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    if done.returncode:  # otherwise its stderr is only the peers' progress bars
        sys.stderr.write(done.stderr)
    done.check_returncode()
    return json.loads(done.stdout)


def medians(measure):
    """The median of each number that `measure` gives, over the rounds."""
    rounds = [measure() for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def in_words(script, *words):
    """A measurement that gives a template and its numbers, filled in with their medians."""
    templates, *columns = zip(
        *(in_fresh_process(script, *words) for _ in range(ROUNDS)), strict=True
    )
    return templates[0].format(*map(statistics.median, columns))


def timed(call, repeats=1):
    """The least time of several calls, and the last result."""
    import jax

    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    print(
        "|",
        " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )
