"""One kernel gathers, scatters and checksums: it copies pages from any address to any other.

Pinned host memory has the same address on the GPU, so either side, and the table, may be DRAM.
"""

from typing import Any

import triton
import triton.language as tl

from strata_vllm.device.pages import POSITION_STEP

# A program takes a tile at a time, so 4 MiB are one tile for each SM of an H100.
TILE_BYTES = 32 << 10
# Few threads and few registers, so that a program finds room on an SM beside the model's.
NUM_WARPS = 4

_TILE_WORDS = tl.constexpr(TILE_BYTES // 8)
# Each of the 128 threads has four 16-byte loads in flight.
_ROUND_WORDS = tl.constexpr(1024)
_POSITION_STEP = tl.constexpr(POSITION_STEP)


@triton.jit
def copy_pages(table: tl.tensor, sums: tl.tensor, pages: int, tiles_per_page: int) -> None:
    """`table` has the rows of `device.pages.Pages`. A page whose target is 0 is only summed.

    `sums` gets partial checksums by [page, tile], whose rows add up modulo 2**64.
    """
    words = tl.pointer_type(tl.uint64)
    for tile in range(tl.program_id(0), pages * tiles_per_page, tl.num_programs(0)):
        page = tile // tiles_per_page
        source = tl.multiple_of(tl.load(table + page).to(words), 16)
        address = tl.load(table + pages + page)
        target = tl.multiple_of(address.to(words), 16)
        # Pages are whole multiples of 16 bytes. Told so, the compiler moves two words at a time.
        length = (tl.load(table + 2 * pages + page) // 16).to(tl.int32) * 2
        first = tile % tiles_per_page * _TILE_WORDS
        total = tl.full([_ROUND_WORDS], 0, tl.uint64)
        for start in range(first, tl.minimum(first + _TILE_WORDS, length), _ROUND_WORDS):
            index = start + tl.arange(0, _ROUND_WORDS)
            inside = index < length
            data = tl.load(source + index, mask=inside, other=0, eviction_policy="evict_first")
            tl.store(target + index, data, mask=inside & (address != 0))
            mixed = data ^ ((index + 1).to(tl.uint64) * _POSITION_STEP)
            total += tl.where(inside, (mixed & 0xFFFFFFFF) * (mixed >> 32) + mixed, 0)
        tl.store(sums + tile, tl.sum(total).to(tl.int64, bitcast=True))


def compile_copy_pages(target: Any = None) -> Any:
    """For the current GPU by default. One build serves every launch, and takes plain addresses."""
    signature = {"table": "*i64", "sums": "*i64", "pages": "i32", "tiles_per_page": "i32"}
    source = triton.compiler.ASTSource(copy_pages, signature)
    return triton.compile(source, target, {"num_warps": NUM_WARPS})
