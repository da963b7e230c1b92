"""One kernel gathers, scatters and checksums: it copies pages from any address to any other.

Pinned host memory has the same address on the GPU, so either side may be DRAM.
"""

import torch
import triton
import triton.language as tl

from strata_vllm.device.pages import POSITION_STEP

# 32 KiB a tile: each of 512 threads has four 16-byte loads in flight.
TILE_WORDS = 4096
NUM_WARPS = 16


@triton.jit(do_not_specialize=["pages", "tiles_per_page"], do_not_specialize_on_alignment=["table"])
def copy_pages_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    pages: tl.int32,
    tiles_per_page: tl.int32,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    STORE: tl.constexpr,
    CHECKSUM: tl.constexpr,
) -> None:
    words = tl.pointer_type(tl.uint64)
    for tile in range(tl.program_id(0), pages * tiles_per_page, tl.num_programs(0)):
        page = tile // tiles_per_page
        source = tl.multiple_of(tl.load(table + page).to(words), 16)
        # Pages are whole multiples of 16 bytes. Told so, the compiler moves two words at a time.
        length = (tl.load(table + 2 * pages + page) // 16).to(tl.int32) * 2
        index = tile % tiles_per_page * TILE + tl.arange(0, TILE)
        inside = index < length
        data = tl.load(source + index, mask=inside, other=0, eviction_policy="evict_first")
        if STORE:
            target = tl.multiple_of(tl.load(table + pages + page).to(words), 16)
            tl.store(target + index, data, mask=inside)
        if CHECKSUM:
            mixed = data ^ ((index + 1).to(tl.uint64) * STEP)
            terms = (mixed & 0xFFFFFFFF) * (mixed >> 32) + mixed
            tl.store(sums + tile, tl.sum(tl.where(inside, terms, 0)).to(tl.int64, bitcast=True))


def copy_pages(
    table: torch.Tensor, largest_page: int, programs: int, store: bool, checksum: bool
) -> torch.Tensor:
    """Launches on the current stream. `table` has the int64 rows of `device.pages.Pages`.

    With `checksum`, returns partial sums by [page, tile], whose rows add up modulo 2**64.
    """
    pages, tiles_per_page = table.shape[1], triton.cdiv(largest_page, TILE_WORDS * 8)
    sums = table.new_empty((pages, tiles_per_page)) if checksum else table
    copy_pages_kernel[(min(programs, pages * tiles_per_page),)](
        table,
        sums,
        pages,
        tiles_per_page,
        TILE=TILE_WORDS,
        STEP=POSITION_STEP,
        STORE=store,
        CHECKSUM=checksum,
        num_warps=NUM_WARPS,
    )
    return sums
