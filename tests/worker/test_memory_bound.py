"""Resident memory, in a process of its own so that nothing freed earlier can hide growth."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from harness import has_gpu
from strata_vllm.config import MIB

DRAM, WINDOW, OVERHEAD = 256 * MIB, 64 * MIB, 160 * MIB
PAGES = [64 << 10] * 16
BLOCKS = 512


def growth_by_round(folder):
    import torch  # noqa: F401  (vLLM's, so not counted)

    before = psutil.Process().memory_info().rss + BLOCKS * sum(PAGES)
    from harness.rig import Rig, load, reads_of, save
    from strata_vllm.protocol import Prefetch

    blocks, slots = list(range(BLOCKS)), list(range(DRAM // sum(PAGES)))
    with Rig([PAGES], BLOCKS, len(slots), folder, {"staging_size": WINDOW}) as rig:
        writes, growth = rig.writes(blocks), []
        for _ in range(4):
            for jobs in (
                [save(slots, blocks[: len(slots)]), *writes],
                [load(reads=reads_of(writes, blocks)), *map(Prefetch, reads_of(writes, slots))],
            ):
                assert not any(done.failed for done in rig.run(*jobs).results)
            growth.append(psutil.Process().memory_info().rss - before)
    return growth


@pytest.mark.skipif(has_gpu(), reason="CUDA's own context would be counted")
def test_resident_memory_is_the_pool_the_window_and_a_fixed_overhead(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        growth = fresh.submit(growth_by_round, tmp_path).result()
    assert min(growth) > DRAM + WINDOW
    assert max(growth) < DRAM + WINDOW + OVERHEAD, [g / MIB for g in growth]
    assert growth[-1] - growth[0] < 8 * MIB
