"""`override` on generators and coroutines, which share a thread with other code."""

import asyncio
import contextlib
import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import jaxrig

changed = jaxrig.override(x64=False, deterministic=True)
INSIDE, OUTSIDE = ("float32", True), ("float64", False)


def now():
    return jnp.ones(1).dtype.name, jaxrig.settings().deterministic


def test_a_generator_has_the_settings_at_every_step_and_its_caller_never():
    @changed
    def echo():
        try:
            sent = yield now()
            yield sent, now()
        except KeyError:
            yield "caught", now()
        return now()

    steps = echo()
    assert (next(steps), now()) == (INSIDE, OUTSIDE)
    assert (steps.send("sent"), now()) == (("sent", INSIDE), OUTSIDE)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(steps.throw, KeyError()).result() == ("caught", INSIDE)
    with pytest.raises(StopIteration) as stop:
        next(steps)
    assert (stop.value.value, now()) == (INSIDE, OUTSIDE)


def test_clean_up_has_them_and_the_block_of_a_context_manager_does_not():
    seen = []

    @changed
    def resource():
        try:
            yield
        finally:
            seen.append(now())

    with contextlib.contextmanager(resource)():
        assert now() == OUTSIDE
    steps = resource()
    next(steps)
    steps.close()
    assert seen == [INSIDE] * 2


def test_a_block_that_stays_open_across_a_yield_is_the_bodys_alone():
    def read():
        found = jaxrig.settings()
        return found.x64, found.debug_nans, found.kernels

    @changed
    def body():
        with jaxrig.override(debug_nans=True, kernels="xla"), jax.enable_x64(True):
            yield read()
            yield read()
        yield read()

    steps = [(inside, read()) for inside in body()]
    assert [inside for inside, _ in steps] == [(True, True, "xla")] * 2 + [(False, False, "auto")]
    assert {outside for _, outside in steps} == {(True, False, "auto")}


def test_such_a_block_holds_whatever_the_caller_does_between_steps():
    @jaxrig.override(progress=False)
    def body():
        with jaxrig.override(x64=True):
            yield now()
            yield now()
        yield now()
        yield now()

    steps, seen = body(), []
    for x64, deterministic in [(True, True), (False, False), (False, False), (True, False)]:
        with jaxrig.override(x64=x64, deterministic=deterministic):
            seen.append(next(steps))
    assert seen == [("float64", True), OUTSIDE, ("float32", False), OUTSIDE]


def test_a_generator_that_was_started_before_it_was_returned():
    def echo():
        sent = yield
        yield sent, now()

    @changed
    def started():
        next(steps := echo())
        return steps

    assert started().send(2) == (2, INSIDE)


def test_blocks_of_tasks_that_are_not_decorated_end_cleanly():
    async def task():
        with jaxrig.override(deterministic=True):
            await asyncio.sleep(0)
            return await asyncio.to_thread(now)

    async def main():
        return await asyncio.gather(task(), task())

    with ThreadPoolExecutor(1) as own_thread:
        assert own_thread.submit(asyncio.run, main()).result() == [("float64", True)] * 2
        assert own_thread.submit(now).result() == OUTSIDE


def test_the_workers_and_slices_of_a_body_have_its_settings():
    @changed
    def body():
        yield jaxrig.imap(lambda x: x + jaxrig.settings().deterministic, [1.0], backend="queue")

    ((_, found),) = next(body())
    assert (found.dtype, found[0]) == ("float32", 2)


def test_other_settings_follow_the_caller():
    steps = changed(lambda: (jaxrig.settings().progress for _ in itertools.count()))()
    for value in (True, False):
        with jaxrig.override(progress=value):
            assert next(steps) is value


def test_tasks_that_take_turns_keep_their_own_settings():
    async def watch():
        seen = set()
        for _ in range(3):
            seen.add(now())
            await asyncio.sleep(0)
        return seen

    @changed
    async def parent():
        return await watch(), await asyncio.create_task(watch())

    async def main():
        return await asyncio.gather(parent(), watch(), changed(lambda: watch())())

    assert asyncio.run(main()) == [({INSIDE}, {OUTSIDE}), {OUTSIDE}, {INSIDE}]


def test_a_cancelled_task_cleans_up_with_them():
    @changed
    async def sleeper():
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            return now()

    async def main():
        task = asyncio.create_task(sleeper())
        await asyncio.sleep(0)
        task.cancel()
        return await task

    assert asyncio.run(main()) == INSIDE


@pytest.mark.parametrize("ending", ["exhausted", "closed", "left to the loop"])
def test_an_asynchronous_generator(ending):
    seen, kept = [], []

    @changed
    async def items():
        try:
            await asyncio.sleep(0)
            seen.append((yield now()))
        finally:
            await asyncio.sleep(0)
            seen.append(now())

    async def main():
        kept.append(steps := items())
        assert (await anext(steps), now()) == (INSIDE, OUTSIDE)
        if ending == "exhausted":
            with pytest.raises(StopAsyncIteration):
                await steps.asend("sent")
        elif ending == "closed":
            await steps.aclose()

    asyncio.run(main())
    assert seen == ["sent"] * (ending == "exhausted") + [INSIDE]


def test_a_function_keeps_its_kind():
    def generator():
        yield

    async def coroutine():
        pass

    async def both():
        yield

    assert inspect.isgeneratorfunction(changed(generator))
    assert inspect.iscoroutinefunction(changed(coroutine))
    assert inspect.isasyncgenfunction(changed(both))


def test_one_override_serves_one_block():
    scope = jaxrig.override(x64=False)
    with scope, pytest.raises(jaxrig.ConfigError, match="for each block"), scope:
        pass
    assert now() == OUTSIDE


def test_without_configure(fresh):
    fresh("""
        import asyncio, numpy as np

        def shifted():
            return jaxrig.map(lambda t: t + 0.25, np.array([2460000.1]))[0].item()

        @jaxrig.override(x64=True)
        def generator():
            yield shifted()

        @jaxrig.override(x64=True)
        async def coroutine():
            return shifted()

        assert next(generator()) == asyncio.run(coroutine()) == 2460000.1 + 0.25
        assert shifted() == 2460000.25
    """)
