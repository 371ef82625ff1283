"""Every use of JAX's private modules. JAX is imported only when a function is called.

A later JAX may rename any private name. A feature in `_OPTIONAL` is then turned off, and anything
else raises an error that says which JAX to install.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator

TYPE_CHECKING = False  # importing `typing` would be a large part of `import jaxrig`
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

COMPILE_CACHE = "the compile cache on disk"
_QUIET_CACHE = "silencing XLA's false warnings about cached programs"
_TRACE_CONTEXT = "the quick check that JAX's settings are unchanged"
_GLOBAL_OPTIONS = "the quick reading of JAX's options"
_PLACING = "the quick placing of small results"
_DEFINITIONS = "fusing the operations that JAX defines in Python"
_SAFE_COMPILING = "the guard against a crash at exit after Ctrl-C in a compilation"
_SAFE_DISPATCH = "the guard against a crash at exit after Ctrl-C in a program with callbacks"
_DEFAULT_MESH = "the spreading of map and map_sum under jit, for arrays that are on no mesh"
_VMAP_AXES = "the spreading of map and map_sum under jit, for arrays replicated on explicit axes"
_CHECKIFY = "checkify of a function that calls jaxrig"
_ROLLBACK = "keeping the running backends when configure fails"

_OPTIONAL = {
    COMPILE_CACHE: [
        f"compilation_cache:{name}"
        for name in ("_cache", "_cache_initialized", "compress_executable", "decompress_executable")
    ],
    _QUIET_CACHE: ["compilation_cache:get_executable_and_time"],
    _TRACE_CONTEXT: ["config:trace_context"],
    _GLOBAL_OPTIONS: ["config:config._value_holders"],
    _PLACING: ["interpreters.pxla:batched_device_put"],
    _DEFINITIONS: ["interpreters.mlir:_lowerings"],
    _SAFE_COMPILING: ["compiler:backend_compile_and_load"],
    _SAFE_DISPATCH: ["interpreters.pxla:ExecuteReplicated.__call__"],
    _DEFAULT_MESH: ["interpreters.pxla:lower_sharding_computation"],
    _VMAP_AXES: [f"core:trace_ctx.axis_env.{x}_axis_names" for x in ("explicit_mesh", "spmd")],
    _CHECKIFY: ["checkify:error_checks", "checkify:checkify_jaxpr"],
    _ROLLBACK: ["xla_bridge:_backends", "xla_bridge:_default_backend"],
}
"""Each feature that jaxrig can do without, and the names under `jax._src` that it needs."""


def _find(path: str) -> Any:
    """Import and return the object named by "module:attribute", relative to `jax._src`."""
    module, _, attributes = path.partition(":")
    found = importlib.import_module(f"jax._src.{module}")
    return functools.reduce(getattr, attributes.split("."), found)


@functools.cache
def has(feature: str) -> bool:
    """Return whether this JAX has the private names that an optional feature needs."""
    try:
        list(map(_find, _OPTIONAL[feature]))
    except (ImportError, AttributeError):
        return False
    return True


def missing_features() -> list[str]:
    return [feature for feature in _OPTIONAL if not has(feature)]


def _required(path: str) -> Any:
    """Return `_find(path)`, or raise a `ConfigError` that says which JAX to install."""
    import jax

    from jaxrig._support.errors import ConfigError

    try:
        return _find(path)
    except (ImportError, AttributeError):
        raise ConfigError(
            f"jaxrig needs jax._src.{path.replace(':', '.')}, which JAX {jax.__version__} does not "
            f"have. Upgrade jaxrig, or: pip install 'jax<{jax.__version__}'"
        ) from None


def is_running() -> bool:
    """Return whether a JAX backend has started. Safe after a fork: no import and no lock."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_transforming() -> bool:
    """Return whether the caller is under `jit`, `grad`, `vmap` or another transformation."""
    now, outermost = _trace_states()
    return bool(now() != outermost)


@functools.cache
def _trace_states() -> tuple[Callable[[], Any], Any]:
    """Return a getter of JAX's current trace state, and the state outside any transformation."""
    import jax.extend

    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state, jax.extend.core.get_opaque_trace_state()


def trace_context() -> Hashable:
    """Return a hashable snapshot of every JAX setting that can change how a function is traced."""
    if has(_TRACE_CONTEXT):
        return sys.modules["jax._src.config"].trace_context()  # type: ignore[no-any-return]
    import jax

    return repr(jax.config.values), jax.sharding.get_abstract_mesh()


def option(name: str) -> Any:
    """Return a JAX option's value in this thread. `jax.config` hides options from type checkers."""
    import jax

    return getattr(jax.config, name)


def global_option(name: str) -> Any:
    """Return a JAX option's value outside any `with` block, or `None` if this JAX lacks it."""
    import jax

    if not has(_GLOBAL_OPTIONS):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as outside:  # a `with` block holds for one thread
            return outside.submit(lambda: jax.config.values.get(name)).result()
    holder: Any = jax.config._value_holders.get(name)
    return holder.get_global() if hasattr(holder, "get_global") else getattr(holder, "value", None)


def swap_global(user_context: Any, value: Any) -> Any:
    """Set a `jax.make_user_context` for all threads, and return its previous value."""
    holder = user_context if hasattr(user_context, "set_global") else user_context._obj  # JAX 0.10
    before = holder.get_global()
    holder.set_global(value)
    return before


def uncommitted(array: Any, aval: Any, sharding: Any, device: Any) -> Any:
    """Put an array on the default `device`, uncommitted, at a sixth of `jax.device_put`'s cost.

    `sharding` is that device's. The array is NumPy's, or is on the device already and not copied.
    """
    if has(_PLACING):
        pxla = sys.modules["jax._src.interpreters.pxla"]
        return pxla.batched_device_put(aval, sharding, [array], [device], committed=False)
    import jax
    import numpy as np

    return jax.device_put(np.asarray(array))


def definition(primitive: Any) -> Callable[..., Any] | None:
    """Return the JAX function `f(*operands, **params)` that a primitive is lowered as, if any."""
    import inspect

    lowerings = _find("interpreters.mlir:_lowerings") if has(_DEFINITIONS) else {}
    rule = getattr(lowerings.get(primitive), "rule", None)
    if getattr(rule, "__qualname__", "").startswith("lower_fun."):
        return inspect.getclosurevars(rule).nonlocals.get("fun")  # type: ignore[arg-type]
    if primitive.name == "call_hi_primitive":
        return getattr(primitive, "to_lojax", None)
    sampler = primitive.name.removeprefix("random_")
    if local := getattr(sys.modules.get("jax._src.random.core"), f"_{sampler}_impl_local", None):
        local = functools.partial(local, use_vmap=True) if sampler == "gamma" else local
        return lambda *operands, out_sharding, **params: local(*operands, **params)
    return None


def dimension_at(dimension: Any, **values: Any) -> Any:
    """Evaluate a symbolic dimension at the given values of its variables, which may be traced."""
    return dimension._evaluate(values)


def registered_platforms() -> list[str]:
    """Load the installed plugins and return every platform's name, best first. Start none."""
    _required("xla_bridge:_discover_and_register_pjrt_plugins")()
    factories = _required("xla_bridge:_backend_factories")
    return sorted(factories, key=lambda name: -factories[name].priority)


def has_tpu_library() -> bool:
    import importlib.util
    import os

    path = os.environ.get("TPU_LIBRARY_PATH", "")
    return os.path.isfile(path) or importlib.util.find_spec("libtpu") is not None  # noqa: PTH113


def snapshot_backends(restore_options: Callable[[], None]) -> Callable[[], None]:
    """Return a function that restores the backends that are running now, or stops all if none is.

    That function calls `restore_options` after it has stopped any new backends, since JAX rejects
    changes to some options while a backend runs.
    """
    import jax.extend

    xla_bridge: Any = sys.modules["jax._src.xla_bridge"] if has(_ROLLBACK) else None
    saved = xla_bridge and (dict(xla_bridge._backends), xla_bridge._default_backend)

    def restore() -> None:
        if not saved or xla_bridge._backends != saved[0]:
            jax.extend.backend.clear_backends()
        restore_options()
        if saved:
            xla_bridge._backends, xla_bridge._default_backend = saved

    return restore


def with_verification(store: Any) -> Any:
    """Wrap a compile cache's store in JAX's check of its entries, if the user turned that on."""
    is_asked = global_option("jax_compilation_cache_check_contents")
    return _required("compilation_cache:VerificationCache")(store) if is_asked else store


@functools.cache
def load_cached_programs_quietly() -> None:
    """Silence XLA's log while it loads a cached program. JAX still warns of real failures."""
    import os

    from jaxlib import utils

    if not has(_QUIET_CACHE):
        return
    from jax._src import compilation_cache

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


def _cache_store() -> Any:
    return _find("compilation_cache:_cache") if has(COMPILE_CACHE) else None


def read_cache_entry(key: str) -> bytes | None:
    """Return an entry of JAX's current compile cache, or `None` if there is no entry or cache."""
    entry = None if (store := _cache_store()) is None else store.get(key)
    return None if entry is None else bytes(_find("compilation_cache:decompress_executable")(entry))


def write_cache_entry(key: str, entry: bytes) -> None:
    if (store := _cache_store()) is not None:
        store.put(key, _find("compilation_cache:compress_executable")(entry))


def use_compile_cache(store: Any | None) -> None:
    """Make `store` JAX's compile cache. With `None`, JAX opens the cache that its options name."""
    if not has(COMPILE_CACHE):
        return
    from jax._src import compilation_cache
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    reset_cache()
    if store is not None:
        compilation_cache._cache, compilation_cache._cache_initialized = store, True


def snapshot_compile_cache() -> Callable[[], None]:
    """Return a function that restores the compile cache that JAX uses now."""
    return functools.partial(use_compile_cache, _cache_store())


def around_compiling(run: Callable[[Callable[[], Any]], Any]) -> None:
    """Patch JAX to pass each compilation to `run`, as a function of no arguments."""
    if not has(_SAFE_COMPILING):
        return
    from jax._src import compiler

    original = compiler.backend_compile_and_load

    def compile_and_load(*args: Any, **kwargs: Any) -> Any:
        return run(functools.partial(original, *args, **kwargs))

    compiler.backend_compile_and_load = compile_and_load


def around_dispatching_callbacks(run: Callable[[Callable[[], Any]], Any]) -> None:
    """Patch JAX to pass each dispatch of a program with host callbacks to `run`, as a function."""
    if not has(_SAFE_DISPATCH):
        return
    from jax._src.interpreters import pxla

    executor: Any = pxla.ExecuteReplicated
    original = executor.__call__

    def call(self: Any, *args: Any) -> Any:
        if not getattr(self, "has_host_callbacks", True):
            return original(self, *args)
        return run(functools.partial(original, self, *args))

    executor.__call__ = call


def default_mesh_of_programs(prefer: Callable[[Any], Any]) -> None:
    """Patch JAX to try lowering a program that has no mesh on `prefer(jaxpr)`, unless `None`."""
    if not has(_DEFAULT_MESH):
        return
    from jax._src.interpreters import pxla

    original: Any = pxla.lower_sharding_computation

    def lower(program: Any, *args: Any, **options: Any) -> Any:
        given = options.get("context_mesh")
        is_exported = getattr(options.get("lowering_parameters"), "for_export", True)
        if given is not None and given.empty and not is_exported and (mesh := prefer(program)):
            # JAX refuses if an array lies elsewhere, or if an ordered effect needs one device.
            with contextlib.suppress(Exception):
                return original(program, *args, **options | {"context_mesh": mesh})
        return original(program, *args, **options)

    pxla.lower_sharding_computation = lower


def mesh_axes_under_vmap() -> set[Hashable] | None:
    """Return the mesh axes that the enclosing `vmap`s map over, or `None` if that is unknown."""
    return set().union(*map(_find, _OPTIONAL[_VMAP_AXES])) if has(_VMAP_AXES) else None


def expand_when_lowered(primitive: Any) -> None:
    """Stop JAX from expanding a primitive whose jaxpr holds "high" operations before lowering.

    The primitive's own `lower_fun` rule expands those operations, such as `searchsorted`.
    """
    primitive.is_high = lambda *avals, **params: False


def checkify_as(primitive: Any, equivalent: Callable[..., Any]) -> None:
    """Make `checkify` check `equivalent(*operands, **params)` in place of a primitive."""
    import inspect

    import jax

    if not has(_CHECKIFY):
        return
    from jax._src import checkify

    start = list(inspect.signature(checkify.checkify_jaxpr).parameters).index("jaxpr")

    def rule(*args: Any, **params: Any) -> Any:
        context, (error, enabled, *operands) = args[:start], args[start:]
        traced = jax.make_jaxpr(functools.partial(equivalent, **params))(*operands)
        if enabled <= checkify.user_checks and not traced.effects:  # there is nothing to check
            return error, primitive.bind(*operands, **params)
        error, results = checkify.checkify_jaxpr(*context, traced, enabled, error, *operands)
        return error, results if primitive.multiple_results else results[0]

    checkify.error_checks[primitive] = rule


def is_in_callback(frame: FrameType | None) -> bool:
    """Return whether a frame belongs to a host callback, or to a function that one has called."""
    while frame and frame.f_globals.get("__name__") != "jax._src.callback":
        frame = frame.f_back
    return frame is not None


def coordinator_store() -> Any:
    """Return the client of `jax.distributed`, which reaches the coordinator's key-value store."""
    return _required("distributed:global_state.client")


@contextlib.contextmanager
def clients_wait_at_shutdown(seconds: int) -> Iterator[None]:
    """Give the distributed clients made in this block a shutdown timeout.

    JAX passes its own timeout only to the coordinator, so a client would give up after 300 s.
    """
    module, make = _required("lib:_jax"), _required("lib:_jax.get_distributed_runtime_client")
    module.get_distributed_runtime_client = functools.partial(make, shutdown_timeout=seconds)
    try:
        yield
    finally:
        module.get_distributed_runtime_client = make


def before_backends_start(prepare: Callable[[], None]) -> None:
    """Patch JAX to call `prepare` before it starts each backend."""
    from jax._src import xla_bridge

    start = _required("xla_bridge:_init_backend")

    def prepare_and_start(platform: str) -> Any:
        prepare()
        return start(platform)

    xla_bridge._init_backend = prepare_and_start


def bind_cpu_collectives(host: str) -> None:
    """Make Gloo listen on `host`, instead of the address that the machine's name resolves to."""
    import jax.extend

    make_collectives = _required("lib:_jax.make_gloo_tcp_collectives")
    make_cpu_client = _required("xla_bridge:make_cpu_client")

    def make_client() -> Any:
        return make_cpu_client(make_collectives(coordinator_store(), hostname=host))

    jax.extend.backend.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
