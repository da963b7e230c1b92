"""The Triton kernel and its host twin against plain Python, byte for byte."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strata_vllm.kernels.pages import TILE_BYTES, copy_pages

from harness import has_gpu
from strata_vllm.device import host, open_device
from strata_vllm.device.pages import POSITION_STEP, page_table

TILE = TILE_BYTES
SIZES = st.sampled_from([16, 48, 4096, 9232, TILE - 16, TILE, TILE + 16, 2 * TILE + 80])


def plain_checksum(data):
    total = 0
    for index, word in enumerate(np.frombuffer(data, "<u8").tolist(), 1):
        mixed = word ^ (index * POSITION_STEP % 2**64)
        total += (mixed % 2**32) * (mixed >> 32) + mixed
    return total % 2**64


def by_triton(pages):
    if has_gpu():
        torch.cuda.synchronize()
        with (device := open_device("cuda", 0)).current():
            return device.stream().checksum(pages)
    sums = torch.empty((pages.shape[1], -(-pages[2].max() // TILE)), dtype=torch.int64)
    copy_pages[3,](torch.from_numpy(pages), sums, *sums.shape)
    return sums.numpy().view(np.uint64).sum(axis=1)


@pytest.mark.parametrize("copy", [by_triton, host.copy_pages])
@settings(max_examples=15)
@given(sizes=st.lists(SIZES, min_size=1, max_size=4), seed=st.integers(0, 99))
def test_copies_exactly_its_pages_and_sums_them(copy, sizes, seed):
    room = max(sizes) + 32
    generator = torch.Generator().manual_seed(seed)
    source = torch.randint(256, (len(sizes), room), dtype=torch.uint8, generator=generator)
    source = source.to("cuda" if has_gpu() and copy is by_triton else "cpu")
    target, expected = torch.full_like(source, 7), torch.full_like(source, 7)
    order = torch.randperm(len(sizes), generator=generator).tolist()
    for row, (to, size) in enumerate(zip(order, sizes, strict=True)):
        expected[to, 16 : 16 + size] = source[row, :size]
    sources = source.data_ptr() + room * np.arange(len(sizes))
    sums = copy(page_table(sources, target.data_ptr() + 16 + room * np.array(order), sizes))
    assert torch.equal(target, expected)
    rows = source.cpu().numpy()
    assert sums.tolist() == [plain_checksum(rows[i, :n].tobytes()) for i, n in enumerate(sizes)]


def test_sums_without_copying():
    data = torch.arange(5000, device="cuda" if has_gpu() else "cpu")
    expected = [plain_checksum(data.cpu().numpy().tobytes())]
    assert by_triton(page_table(data.data_ptr(), 0, 40000)).tolist() == expected
    on_host = data.cpu()
    assert host.copy_pages(page_table(on_host.data_ptr(), 0, 40000)).tolist() == expected


def checksum(data):
    return int(host.copy_pages(page_table(data.ctypes.data, 0, data.nbytes))[0])


@pytest.mark.parametrize("fill", [0, 0xFF, 0x3C])
def test_every_flipped_bit_and_pair_of_top_bits_shows(fill):
    data = np.full(256, fill, np.uint8)
    sums = {checksum(data)}
    flips = [[bit] for bit in range(2048)] + [[63, 63 + 64 * word] for word in range(1, 32)]
    for bits in flips:
        changed = data.copy()
        for bit in bits:
            changed[bit // 8] ^= 1 << bit % 8
        assert checksum(changed) not in sums


@given(st.integers(0, 63), st.integers(1, 63))
def test_swapped_words_show(first, distance):
    data = np.arange(128, dtype=np.uint64)
    swapped = data.copy()
    swapped[[first, first + distance]] = data[[first + distance, first]]
    assert checksum(swapped) != checksum(data)


COMPILE = """
import re, subprocess, triton
from triton.backends.compiler import GPUTarget
from strata_vllm.kernels.pages import NUM_WARPS, compile_copy_pages
for arch in (80, 90, 100):
    built = compile_copy_pages(GPUTarget("cuda", arch, 32))
    lines = built.asm["ptx"].splitlines()
    wide = [
        sum(op in line and (".v2.b64" in line or ".v4.b32" in line) for line in lines)
        for op in ("ld.global", "st.global")
    ]
    open("kernel.cubin", "wb").write(built.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"]
    registers = int(re.search(r"REG:(\\d+) STACK:0", subprocess.check_output(dump, text=True))[1])
    print(arch, *wide, 32 * NUM_WARPS * registers <= 65536 // 8)
"""


def test_builds_for_real_gpus_with_16_byte_accesses_and_an_eighth_of_an_sm_s_registers(tmp_path):
    # In a process of its own, since this one may have Triton's interpreter on.
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = subprocess.run(
        [sys.executable, "-c", COMPILE], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    expected = [f"{arch} 4 4 True" for arch in (80, 90, 100)]
    assert built.stdout.splitlines() == expected, built.stderr
