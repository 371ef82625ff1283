"""Wherever Ctrl-C lands, the call raises `KeyboardInterrupt` and the process exits cleanly."""

import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")

PRELUDE = """
    import atexit, signal, threading, time
    import jax, jax.numpy as jnp, numpy as np
    from jax._src import compiler

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    ctrl_c = lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    x = np.arange(8.0)
"""

# With this, compiling takes long enough that Python would have exited before XLA had finished.
SLOW_TO_COMPILE = """
    def model(p, x):
        for _ in range(12):
            x = jnp.cumsum(jnp.sin(p * x))
        return x

    def compile_and_interrupt(*args, original=compiler.backend_compile_and_load):
        threading.Timer(0.1, ctrl_c).start()
        return original(*args)

    compiler.backend_compile_and_load = compile_and_interrupt
    jaxrig.configure(platform="cpu", cache_dir="off")
"""


@pytest.mark.parametrize(
    "call",
    [
        "fit(lambda p, x: jnp.fft.fft(model(p, x)).real, x, x, 1.0)",
        "map(model, x, args=(x,), lowering='vmap')",
    ],
    ids=["fit", "map"],
)
def test_the_process_survives_ctrl_c_while_xla_compiles(fresh, call):
    fresh(
        f"""{PRELUDE}{SLOW_TO_COMPILE}
    with raises(kind=KeyboardInterrupt):
        jaxrig.{call}
    """
    )


def test_ctrl_c_does_not_wait_for_the_compiler_and_another_ends_the_wait_at_exit(fresh):
    script = fresh.script(
        PRELUDE
        + """
    def compile_for_ever(*args):
        while True:
            time.sleep(0.2)
            if not is_caught or is_exiting:
                ctrl_c()

    is_caught, is_exiting = [], []
    compiler.backend_compile_and_load = compile_for_ever
    jaxrig.configure(platform="cpu", cache_dir="off")
    with raises(kind=KeyboardInterrupt):
        jaxrig.map(jnp.sin, x, lowering="vmap")
    is_caught.append(True)
    atexit.register(is_exiting.append, True)
    print("caught")
    """
    )
    done = fresh.python(script, PYTHONUNBUFFERED="")
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, "caught\n", "")


CALLS_BACK = """
    def work(x):
        calls.append(x)
        time.sleep(0.01)
        return x

    def slow(x):
        step = lambda _, x: jax.pure_callback(work, jax.typeof(x), x, vmap_method="sequential")
        return jax.lax.fori_loop(0, 10, step, x)

    calls = []
    jaxrig.configure(platform="cpu", cpu_devices=2, cache_dir="off")
"""


def test_the_process_survives_ctrl_c_while_a_program_with_callbacks_is_dispatched(fresh):
    fresh(
        PRELUDE
        + CALLS_BACK
        + """
    def interrupt_after_dispatch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_handle_token_bufs":
            signal.raise_signal(signal.SIGINT)

    jaxrig.map_sum(slow, x)
    sys.setprofile(interrupt_after_dispatch)
    with raises(kind=KeyboardInterrupt):
        jaxrig.map_sum(slow, x)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    )


def test_the_process_survives_ctrl_c_while_a_jitted_sum_with_callbacks_runs(fresh):
    """JAX keeps no record of a jitted function's later calls."""
    script = fresh.script(
        PRELUDE
        + CALLS_BACK
        + """
    total = jax.jit(lambda x: jaxrig.map_sum(slow, x))
    for _ in range(2):  # the first also loads jaxrig, which changes the keys of JAX's cache
        total(x).block_until_ready()
    pending = total(x)
    signal.raise_signal(signal.SIGINT)
    """
    )
    done = fresh.python(script)
    assert done.returncode == -signal.SIGINT, done.stderr


@pytest.fixture
def handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def through(callback):
    return lambda x: jax.pure_callback(callback, jax.typeof(x), x, vmap_method="sequential")


X = np.arange(4.0)
CALLS = {
    "map": lambda fn: jaxrig.map(fn, X, devices=1),
    "imap": lambda fn: list(jaxrig.imap(fn, X, devices=1)),
    "map_sum": lambda fn: jaxrig.map_sum(fn, X, devices=1),
    "find_nan": lambda fn: jaxrig.find_nan(fn, (jnp.ones(()),)),
    "fit": lambda fn: jaxrig.fit(lambda p, x: p * fn(x), X, X, 2.0),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_in_a_callback_is_a_keyboard_interrupt(name, handler):
    calls = []

    def interrupt_once(x):
        if not calls:
            calls.append(x)
            signal.raise_signal(signal.SIGINT)
        return x

    with pytest.raises(KeyboardInterrupt):
        CALLS[name](through(interrupt_once))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_raises_nothing_lets_the_call_finish(handler):
    heard = []
    signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    fn = through(lambda x: signal.raise_signal(signal.SIGINT) or x)
    assert jaxrig.map_sum(fn, [3.0], devices=1) == 3
    assert set(heard) == {signal.SIGINT}
