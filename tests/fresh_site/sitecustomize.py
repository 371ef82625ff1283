"""Python runs this at the start of each fresh process. It imports nothing of JAX or jaxrig."""

import gc
import os
import sys

gc.set_threshold(50_000)  # importing JAX and tracing make many objects, and little garbage


class ShareProgramsOnceJaxIsImported:
    def find_spec(self, name, path, target=None):
        if name != "jax._src.compiler":
            return None
        from importlib.machinery import PathFinder
        from pathlib import Path

        import shared_programs

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            shared_programs.install(module, Path(os.environ["SHARED_PROGRAMS"]))

        spec.loader.exec_module = execute_and_patch
        return spec


if "SHARED_PROGRAMS" in os.environ:
    sys.meta_path.insert(0, ShareProgramsOnceJaxIsImported())
