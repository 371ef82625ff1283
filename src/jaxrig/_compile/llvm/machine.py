"""Compiles LLVM IR to machine code, keeps the code in the compile cache, and loads it."""

import functools
import hashlib
import platform
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrig._config.caching import compile_cache
from jaxrig._support import timeline

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}

_loaded: weakref.WeakValueDictionary[bytes, "Code"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Processor(NamedTuple):
    """A processor's target triple, model and features, as LLVM names them."""

    triple: str
    name: str
    features: str

    @property
    def architecture(self) -> str:
        return _ARCHITECTURES[self.triple.partition("-")[0]]

    @property
    def has_masks(self) -> bool:
        """Whether the processor has mask registers for vectors of booleans, as AVX-512 does."""
        return self.register_bytes == 64

    @property
    def register_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


class Code:
    """One function's loaded machine code, which is freed with this object."""

    def __init__(self, object_file: bytes, name: str, digest: bytes) -> None:
        llvm, self.digest = _llvm(), digest
        context = llvm.create_context()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), _machine(host()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        self.address: int = engine.get_function_address(name)
        self.address_of: Callable[[str], int] = engine.get_global_value_address
        # Do not free the code at exit, when other threads may still be running it.
        weakref.finalize(self, _close, engine, context).atexit = False


def is_supported() -> bool:
    return platform.machine().lower() in _ARCHITECTURES


@functools.cache
def host() -> Processor:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def load(text: str, name: str, is_optimised: bool = True) -> Code:
    """Compile a module and load its function `name`. Equal modules share their code."""
    key = f"{_llvm().llvm_version_info} {host()} {is_optimised} {text}"
    digest = hashlib.sha256(key.encode()).digest()
    with _lock:
        if (code := _loaded.get(digest)) is None:
            code = _loaded[digest] = Code(_object_file(text, digest, is_optimised), name, digest)
    return code


def compile_for(text: str, processor: Processor, is_optimised: bool = True) -> bytes:
    """Return a module's object file. No optimiser pass runs, since the graph has simplified it."""
    llvm = _llvm()
    # Use a new context, since a context keeps every constant that it has seen.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = processor.triple
        module.verify()  # invalid IR then raises an exception, instead of aborting
        with _machine(processor, is_optimised) as machine:
            module.data_layout = str(machine.target_data)
            return bytes(machine.emit_object(module))


def _object_file(text: str, digest: bytes, is_optimised: bool) -> bytes:
    """Return a module's object file from the compile cache, or compile it and store it there.

    An entry begins with a checksum of its key and its code, since damaged code would be run.
    """
    key, size = ("llvm", digest.hex()), len(digest)
    entry = compile_cache.read_entry(key)
    if entry and entry[:size] == hashlib.sha256(digest + entry[size:]).digest():
        return entry[size:]
    started = time.perf_counter()
    found = compile_for(text, host(), is_optimised)
    timeline.record("host", "compile", started, time.perf_counter())
    compile_cache.write_entry(key, hashlib.sha256(digest + found).digest() + found)
    return found


def _machine(processor: Processor, is_optimised: bool = True) -> Any:
    target = _llvm().Target.from_triple(processor.triple)
    level = 2 if is_optimised else 0
    return target.create_target_machine(processor.name, processor.features, opt=level, jit=True)


def _close(engine: Any, context: Any) -> None:
    engine.close()
    context.close()


@functools.cache
def _llvm() -> Any:
    """Import and initialise llvmlite, on first use."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm
