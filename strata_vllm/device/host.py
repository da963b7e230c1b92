"""The CPU version of the page kernel: the same copy and checksum, compiled and free of the GIL."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from strata_vllm.device.pages import PAGE_GRAIN, POSITION_STEP, Checksums, Pages

# Copied and then summed, while it is still in the first-level cache.
_PIECE_BYTES = 16 << 10


@intrinsic
def _words(context: Any, address: Any) -> Any:
    words = numba.types.CPointer(numba.uint64)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(words))

    return words(address), emit


@intrinsic
def _stream_grain(context: Any, source: Any, target: Any) -> Any:
    """Stores past the caches. A plain store first reads the memory that it overwrites."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        grain = ir.VectorType(ir.IntType(64), PAGE_GRAIN // 8).as_pointer()
        source, target = (builder.inttoptr(address, grain) for address in arguments)
        store = builder.store(builder.load(source, align=PAGE_GRAIN), target, align=PAGE_GRAIN)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(source, target), emit


@intrinsic
def _finish_streaming(context: Any) -> Any:
    """Until this, other cores and devices may not see the streamed stores."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), emit


@numba.njit("uint64[::1](int64[:, :])", nogil=True)
def copy_pages(pages: Pages) -> Checksums:
    """Copies each page whose target is not 0, and returns every page's checksum."""
    step, low, half = np.uint64(POSITION_STEP), np.uint64(0xFFFFFFFF), np.uint64(32)
    sums = np.empty(pages.shape[1], np.uint64)
    for page in range(pages.shape[1]):
        source, target, size = pages[0, page], pages[1, page], pages[2, page]
        total = position = np.uint64(0)
        for start in range(0, size, _PIECE_BYTES):
            piece = min(_PIECE_BYTES, size - start)
            for grain in range(piece // PAGE_GRAIN if target else 0):
                at = start + grain * PAGE_GRAIN
                _stream_grain(source + at, target + at)
            words = _words(source + start)
            for index in range(piece // 8):
                position += step
                mixed = words[index] ^ position
                total += (mixed & low) * (mixed >> half) + mixed
        sums[page] = total
    _finish_streaming()
    return sums
