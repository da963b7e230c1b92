"""The page kernel's twin for DRAM: the same copy and checksum, compiled and free of the GIL."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from strata_vllm.device.pages import POSITION_STEP, Checksums, Pages


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    words = numba.types.CPointer(numba.uint64)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(words))

    return words(address), emit


@numba.njit("uint64[::1](int64[:, :])", nogil=True)
def copy_pages(pages: Pages) -> Checksums:
    """Copies each page whose target is not 0, and returns every page's checksum."""
    step, low, half = np.uint64(POSITION_STEP), np.uint64(0xFFFFFFFF), np.uint64(32)
    sums = np.empty(pages.shape[1], np.uint64)
    for page in range(pages.shape[1]):
        source, target = _pointer(pages[0, page]), _pointer(pages[1, page])
        store = pages[1, page] != 0
        total = position = np.uint64(0)
        for index in range(pages[2, page] // 8):
            word = source[index]
            if store:
                target[index] = word
            position += step
            mixed = word ^ position
            total += (mixed & low) * (mixed >> half) + mixed
        sums[page] = total
    return sums
