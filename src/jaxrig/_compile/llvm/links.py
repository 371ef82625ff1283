"""Prepares a kernel to be called by another kernel, through `kernel.calls.call`."""

from collections.abc import Sequence

import numpy as np

from jaxrig._compile.llvm.launch import STOPPED_CLOCK, NativeKernel
from jaxrig._hardware.host_arrays import address_of


class Link:
    """A closure of a kernel over its constants and its own memory, for use by one thread.

    The kernel's first input is a vector. The caller passes a vector of `size` elements, and gets
    one in which the kernel's results begin at `places`. Elements that the kernel does not read are
    ignored, and those that it does not write are 0.

    Attributes:
        words: the five addresses that `Body._call` reads, as pairs of uint32, since JAX has no
            uint64 without x64.
    """

    BLANK = np.zeros(10, np.uint32)
    """A placeholder for `words` while the caller is traced."""

    def __init__(
        self, kernel: NativeKernel, consts: Sequence[np.ndarray], size: int, places: Sequence[int]
    ) -> None:
        item, results = kernel.program.input_types[0], kernel.program.result_types
        spans = [slice(place, place + y.size) for place, y in zip(places, results, strict=True)]
        given, found = (np.zeros(n, item.dtype) for n in (size, max(x.stop for x in spans)))
        parts = (found[span] for span in spans)
        arrays = [given[: item.size], *consts, *kernel.tables, *parts, kernel.new_scratch()]
        assert [x.nbytes for x in arrays] == kernel.item_bytes  # the kernel trusts these sizes
        table = np.array(list(map(address_of, arrays)), np.uint64)
        pointed_to: list[np.ndarray] = [table, STOPPED_CLOCK, given, found]
        addresses = [kernel.code.address, *map(address_of, pointed_to)]
        self.words = np.array(addresses, np.uint64).view(np.uint32)
        self._keep_alive = kernel, arrays, table
