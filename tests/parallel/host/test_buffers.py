"""How chunks are cut from items that are read by slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrig
from jaxrig._inputs import lazy
from jaxrig._parallel.host.schedule import Schedule


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("backend", "lowering"), [("queue", "lanes"), ("queue", "vmap"), ("shard_map", "vmap")]
)
def test_a_preempted_chunk_is_not_read_again(backend, lowering, monkeypatch):
    def take_and_tick(schedule, *args):
        """As if every read outlasted a tick of the clock."""
        taken = take(schedule, *args)
        schedule.tick()
        return taken

    def read(start, stop):
        reads.extend(range(start, stop))
        return stored[start:stop].copy()

    def step_often(item):
        return jax.lax.fori_loop(0, item["steps"], lambda _, x: x + 1, jnp.sum(item["row"]))

    random, reads, take = np.random.default_rng(0), [], Schedule.take
    stored, steps = random.normal(size=(1003, 5)), random.integers(9, size=1003)
    monkeypatch.setattr(Schedule, "take", take_and_tick)
    items = {"row": lazy.Rows(stored.shape, stored.dtype, read), "steps": steps}
    found = jaxrig.map(step_often, items, backend=backend, lowering=lowering, batch_size=8)
    assert_allclose(found, stored.sum(axis=1) + steps)
    # The last row also pads the chunk of a device that has no items left.
    assert sorted(row for row in reads if row < 1002) == list(range(1002))
