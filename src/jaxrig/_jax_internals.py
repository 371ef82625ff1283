"""All that jaxrig needs from JAX's private modules. Each function imports JAX when called."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator

TYPE_CHECKING = False  # importing `typing` would be a large part of `import jaxrig`
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any


def is_running() -> bool:
    """Whether a backend is up. Imports nothing and takes no lock, so it is safe after a fork."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_transforming() -> bool:
    """Whether the caller is under `jit`, `grad`, `vmap` or another transformation."""
    from jax._src import core

    return not core.trace_state_clean()


def trace_context() -> Hashable:
    """Every setting of JAX's that can change how a function is traced."""
    from jax._src import config

    context: Hashable = config.trace_context()
    return context


def option(name: str) -> Any:
    """An option's value in this thread. (`jax.config` hides its options from type checkers.)"""
    import jax

    return getattr(jax.config, name)


def global_option(name: str) -> Any:
    """An option's value outside any `with` block; `None` if this JAX lacks it."""
    from jax._src import config

    holder: Any = config.config._value_holders.get(name)
    return holder.get_global() if hasattr(holder, "get_global") else getattr(holder, "value", None)


def swap_global(user_context: Any, value: Any) -> Any:
    """Set a `jax.make_user_context` for all threads, and return its value before."""
    before = user_context._obj.get_global()
    user_context._obj.set_global(value)
    return before


def uncommitted(array: Any, aval: Any, here: Any, device: Any) -> Any:
    """`jax.device_put` to the default `device`, whose sharding is `here`, at a sixth of the cost.

    The array is NumPy's, or lies on that device already and is then not copied.
    """
    from jax._src.interpreters import pxla

    return pxla.batched_device_put(aval, here, [array], [device], committed=False)


def definition(primitive: Any) -> Callable[..., Any] | None:
    """The JAX function of its operands and parameters that a primitive is lowered as, if any."""
    import inspect

    from jax._src import random
    from jax._src.interpreters import mlir

    rule = getattr(mlir._lowerings.get(primitive), "rule", None)
    if getattr(rule, "__qualname__", "").startswith("lower_fun."):
        return inspect.getclosurevars(rule).nonlocals.get("fun")  # type: ignore[arg-type]
    if primitive.name == "call_hi_primitive":
        return primitive.to_lojax  # type: ignore[no-any-return]
    sampler = primitive.name.removeprefix("random_")
    if local := getattr(getattr(random, "core", None), f"_{sampler}_impl_local", None):
        local = functools.partial(local, use_vmap=True) if sampler == "gamma" else local
        return lambda *operands, out_sharding, **params: local(*operands, **params)
    return None


def registered_platforms() -> list[str]:
    """Load the installed plugins and name every platform, best first. Starts none."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    factories = xla_bridge._backend_factories
    return sorted(factories, key=lambda name: -factories[name].priority)


def has_tpu_library() -> bool:
    from jax._src import cloud_tpu_init

    return cloud_tpu_init.get_tpu_library_path() is not None


def keep_backends(restore_options: Callable[[], None]) -> Callable[[], None]:
    """Return a function that brings back the backends that are up now, or their absence.

    It calls `restore_options` while none is up, since JAX refuses some options at other times.
    """
    from jax._src import api, xla_bridge

    backends, default = dict(xla_bridge._backends), xla_bridge._default_backend

    def restore() -> None:
        if xla_bridge._backends != backends:
            api.clear_backends()
        restore_options()
        xla_bridge._backends, xla_bridge._default_backend = backends, default

    return restore


def with_verification(store: Any) -> Any:
    """A compile cache's store, which checks its entries if JAX has been told to."""
    from jax._src import compilation_cache

    is_asked = global_option("jax_compilation_cache_check_contents")
    return compilation_cache.VerificationCache(store) if is_asked else store


@functools.cache
def load_cached_programs_quietly() -> None:
    """Keep XLA's log silent while it loads one. A real fault is raised, and JAX warns of it."""
    import os

    from jax._src import compilation_cache
    from jaxlib import utils

    load = compilation_cache.get_executable_and_time

    def load_quietly(*args: Any, **kwargs: Any) -> Any:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "1" or option("jax_logging_level") != "NOTSET":
            return load(*args, **kwargs)  # the user has set a level
        utils.absl_set_min_log_level(3)
        try:
            return load(*args, **kwargs)
        finally:
            utils.absl_set_min_log_level(1)

    compilation_cache.get_executable_and_time = load_quietly


def check_cache_entry(entry: bytes) -> None:
    """Raise if an entry of the compile cache is damaged."""
    from jax._src import compilation_cache

    compilation_cache.decompress_executable(entry)


def read_cache_entry(key: str) -> bytes | None:
    """From the compile cache that JAX uses now, if there is one."""
    from jax._src import compilation_cache

    store = compilation_cache._cache
    entry = None if store is None else store.get(key)
    return None if entry is None else bytes(compilation_cache.decompress_executable(entry))


def write_cache_entry(key: str, entry: bytes) -> None:
    from jax._src import compilation_cache

    if (store := compilation_cache._cache) is not None:
        store.put(key, compilation_cache.compress_executable(entry))


def use_compile_cache(store: Any | None) -> None:
    """Have JAX use `store`, or for `None` whatever its configuration names."""
    from jax._src import compilation_cache

    compilation_cache.reset_cache()
    if store is not None:
        compilation_cache._cache, compilation_cache._cache_initialized = store, True


def keep_compile_cache() -> Callable[[], None]:
    """Return a function that brings back the store that JAX uses now."""
    from jax._src import compilation_cache

    store = compilation_cache._cache
    return lambda: use_compile_cache(store)


def around_compiling(run: Callable[[Callable[[], Any]], Any]) -> None:
    """Have JAX pass each compilation to `run`, as a function of no arguments."""
    from jax._src import compiler

    original = compiler.backend_compile_and_load

    def compile_and_load(*args: Any, **kwargs: Any) -> Any:
        return run(functools.partial(original, *args, **kwargs))

    compiler.backend_compile_and_load = compile_and_load


def around_dispatching_callbacks(run: Callable[[Callable[[], Any]], Any]) -> None:
    """Have JAX pass each dispatch of a program with host callbacks to `run`, likewise."""
    from jax._src.interpreters import pxla

    executor: Any = pxla.ExecuteReplicated
    original = executor.__call__

    def call(self: Any, *args: Any) -> Any:
        if not self.has_host_callbacks:
            return original(self, *args)
        return run(functools.partial(original, self, *args))

    executor.__call__ = call


def is_in_callback(frame: FrameType | None) -> bool:
    """Whether a frame belongs to a host callback, or to something that one has called."""
    while frame and frame.f_globals.get("__name__") != "jax._src.callback":
        frame = frame.f_back
    return frame is not None


def coordinator_store() -> Any:
    """The client of `jax.distributed`, which has the coordinator's key-value store."""
    from jax._src import distributed

    return distributed.global_state.client


@contextlib.contextmanager
def clients_wait_at_shutdown(seconds: int) -> Iterator[None]:
    """JAX gives its own timeout to the coordinator alone, and a client gives up after 300 s."""
    from jax._src.lib import _jax

    module: Any = _jax
    make = module.get_distributed_runtime_client
    module.get_distributed_runtime_client = functools.partial(make, shutdown_timeout=seconds)
    try:
        yield
    finally:
        module.get_distributed_runtime_client = make


def before_backends_start(prepare: Callable[[], None]) -> None:
    from jax._src import xla_bridge

    start = xla_bridge._init_backend

    def prepare_and_start(platform: str) -> Any:
        prepare()
        return start(platform)

    xla_bridge._init_backend = prepare_and_start


def bind_cpu_collectives(host: str) -> None:
    """Have Gloo listen on this address, instead of the one that the machine's name resolves to."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(coordinator_store(), hostname=host)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
