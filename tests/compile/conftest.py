import ctypes
import mmap

import jax
import numpy as np
import pytest

import jaxrig
from jaxrig._compile.llvm.launch import NativeKernel
from jaxrig._compile.llvm.layout import Layouts


@pytest.fixture(params=["lanes", pytest.param("triton", marks=pytest.mark.triton)])
def lowering(request):
    """Each fused lowering. Triton is interpreted, unless the tests run on a GPU."""
    if request.param == "triton":
        request.getfixturevalue("with_triton")
    with jaxrig.override(kernels="auto" if request.config.getoption("gpu") else "interpret"):
        yield request.param


def between_guard_pages(array, is_at_end):
    """A copy that touches a page which cannot be read or written."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    room = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + start), page, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, room, page + (size - array.nbytes) * is_at_end)
    copy[...] = array
    return copy


@pytest.fixture
def guard_pages(monkeypatch):
    """A native kernel that leaves one of its arrays, at either end, kills the process."""
    run = NativeKernel.run

    def guarded(kernel, count, inputs, results, scratch, *clock):
        tables, types = kernel.tables, kernel.program.input_types
        inputs = [np.asarray(x, t.dtype) for x, t in zip(inputs, types, strict=True)]
        scratch[:] = 0xFF  # NaNs, and negative indices
        for is_at_end in (False, True):
            groups = inputs, results, tables, [scratch]
            given, found, kernel.tables, (room,) = (
                [between_guard_pages(x, is_at_end) for x in group] for group in groups
            )
            done = run(kernel, count, given, found, room)
        for result, y in zip(results, found, strict=True):
            result[...] = y
        return done

    monkeypatch.setattr(NativeKernel, "run", guarded)


@pytest.fixture
def layouts(monkeypatch):
    """Yields the name of each way to lay out a native kernel, which is then the one taken."""

    def each():
        for name in ("along_data", "across_items"):
            with monkeypatch.context() as patch:
                patch.setattr(Layouts, "choose", lambda self, _, name=name: getattr(self, name))
                yield name

    return each


@pytest.fixture
def agrees(lowering, layouts, guard_pages):
    """Checks `map` with that lowering against a plain loop over the jitted function."""

    def check(fn, xs, *args, rtol=1e-11, atol=1e-13):
        count, one = len(jax.tree.leaves(xs)[0]), jax.jit(fn)
        rows = [one(jax.tree.map(lambda x: x[i], xs), *args) for i in range(count)]  # noqa: B023
        expected = jax.tree.map(lambda *ys: np.stack(ys), *rows)
        for layout in layouts() if lowering == "lanes" else [lowering]:
            found = jaxrig.map(fn, xs, args=args, lowering=lowering)
            assert jax.tree.structure(found) == jax.tree.structure(expected)
            paths = jax.tree.leaves_with_path(found)
            for (path, y), wanted in zip(paths, jax.tree.leaves(expected), strict=True):
                name = f"{layout}: {jax.tree_util.keystr(path)}"
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(y, wanted, rtol, atol, err_msg=name, strict=True)
                else:
                    np.testing.assert_array_equal(y, wanted, err_msg=name, strict=True)
        return found

    return check
