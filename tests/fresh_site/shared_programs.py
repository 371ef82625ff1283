"""Lets the suite's processes, and its later runs, load a program that any of them has compiled.

Most of the suite's time goes into XLA. This store lies beneath JAX's compile cache and jaxrig's, so
no setting changes, and a program is the very one that XLA would compile: the key is JAX's own, with
the size of XLA's thread pools.
"""

import contextlib
import copy
import os
import threading

_MOST_BYTES = 2**30


def install(compiler, folder):
    """Patch the module `jax._src.compiler`. `folder` must be for one model of processor."""
    compile_anew = compiler.backend_compile_and_load

    def compile_once(backend, module, devices, options, host_callbacks):
        if backend.platform != "cpu" or host_callbacks:  # a callback is part of its process
            return compile_anew(backend, module, devices, options, host_callbacks)
        if os.environ.get("SKIP_OPTIMISATION"):
            options = _unoptimised(options)
        path = folder / _key(backend, module, devices, options)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            with _silenced():
                return backend.deserialize_executable(path.read_bytes(), devices, options)
        executable = compile_anew(backend, module, devices, options, host_callbacks)
        draft = path.with_name(f"draft-{os.getpid()}-{threading.get_ident()}")
        with contextlib.suppress(OSError, RuntimeError):  # the disk is full, or XLA cannot save it
            folder.mkdir(parents=True, exist_ok=True)  # another worker may have cleared it
            draft.write_bytes(executable.serialize())
            draft.replace(path)
        return executable

    compiler.backend_compile_and_load = compile_once


def trim(folder):
    """Remove the programs that have gone unused for longest, until the rest fit the cap."""
    room = _MOST_BYTES
    with contextlib.suppress(FileNotFoundError):  # another run is at work in it
        for path in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()


def _unoptimised(options):
    from jaxrig._support.versions import QUICKEST_CPU_COMPILE

    options = copy.deepcopy(options)
    overrides = dict(options.env_option_overrides) | dict(QUICKEST_CPU_COMPILE)
    overrides["xla_cpu_parallel_codegen_split_count"] = 1  # the other cores are busy
    options.env_option_overrides = [*overrides.items()]
    return options


def _key(backend, module, devices, options):
    import numpy as np
    from jax._src import cache_key

    options = copy.deepcopy(options)  # it names the process's own cache, which only a GPU would use
    options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir = ""
    threads = [os.environ.get(name, "") for name in ("PJRT_NPROC", "NPROC")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    of_jax = cache_key.get(module, np.array(list(devices)), options, backend)
    return "-".join([of_jax, *threads, str(cores), str(backend.local_device_count())])


@contextlib.contextmanager
def _silenced():
    """Before JAX 0.12, XLA logs a false error about the processor at each load."""
    from jaxlib import utils

    utils.absl_set_min_log_level(3)
    try:
        yield
    finally:
        utils.absl_set_min_log_level(int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")))
