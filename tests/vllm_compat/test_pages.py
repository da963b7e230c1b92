"""Copying the pages that `map_pages` names moves a whole block, and nothing of any other."""

import pytest
import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from strata_vllm.config import ConfigError
from strata_vllm.device import host
from strata_vllm.device.pages import page_table
from strata_vllm.vllm_compat.worker import map_pages
from tests.vllm_compat.caches import BLOCKS, allocate, attention, group, plan

COMPACT = [layout.name for layout in KVCacheLayout if layout.is_block_compact]
LAYER_MAJOR = [name for name in COMPACT if name.startswith("L")]


def assert_moves_whole_blocks(config, caches):
    maps, _ = map_pages(config, caches)
    memory = torch.empty(0, dtype=torch.uint8).set_(next(iter(caches.values())).untyped_storage())
    for number, cache_group in enumerate(config.kv_cache_groups):
        memory.random_(generator=torch.Generator().manual_seed(number))
        layers = [
            caches[name].view(torch.uint8).unflatten(0, (BLOCKS, -1))
            for name in cache_group.layer_names
        ]
        expected = [layer[[0, 1, 2, 1, 4]] for layer in layers]

        pages = maps[number]
        host.copy_pages(page_table(pages.addresses([1]), pages.addresses([3]), pages.sizes))

        assert all(map(torch.equal, layers, expected, strict=True))


@pytest.mark.parametrize("layout", COMPACT)
@pytest.mark.parametrize("block_size", [16, 32, 48, 64, 128, 256])
@pytest.mark.parametrize(
    "shape",
    [{}, {"head_size": 40, "heads": 3, "dtype": torch.uint8}],
    ids=["bf16", "odd-fp8"],
)
def test_attention(layout, block_size, shape):
    config = plan([group([attention(block_size, **shape)] * 3)], layout)

    assert_moves_whole_blocks(config, allocate(config))


@pytest.mark.parametrize("layout", LAYER_MAJOR)
@pytest.mark.parametrize("padded", [None, 128 * 512 + 1024])
@pytest.mark.parametrize("kernel_block_size", [16, 64])
def test_blocks_that_a_kernel_splits(layout, padded, kernel_block_size):
    config = plan([group([attention(128, page_size_padded=padded)] * 2)], layout)
    caches = allocate(config, kernel_block_size)

    assert len(caches["layer0"]) == BLOCKS * 128 // kernel_block_size
    assert_moves_whole_blocks(config, caches)


@pytest.mark.parametrize("layout", COMPACT)
def test_groups_that_overlay_one_another(layout):
    full = attention()
    state = MambaSpec(
        block_size=16,
        shapes=((3, 24), (4, 8, 8)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=full.page_size_bytes,
    )
    groups = [
        group([full] * 2),
        group([full] * 2, managers.SlidingWindowManager, "window", sliding_window=32),
        group([state], managers.MambaManager, "state", enable_prefix_caching=True),
    ]
    config = plan(groups, layout)

    assert_moves_whole_blocks(config, allocate(config))


@pytest.mark.parametrize("layout", COMPACT)
def test_latents_with_indexer_caches(layout):
    latent = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    indexer = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=132, dtype=torch.uint8)
    config = plan([group([latent, indexer] * 2)], layout)
    caches = allocate(config)

    assert map_pages(config, caches)[0][0].page_bytes == [64 * 576 * 2, 64 * 132] * 2
    assert_moves_whole_blocks(config, caches)


def test_a_layer_that_shares_kv_has_no_pages_of_its_own():
    caches = allocate(plan([group([attention()] * 2)]))
    caches["layer2"] = caches["layer0"]

    maps, places = map_pages(plan([group([attention()] * 3)]), caches)

    assert len(maps[0].page_bytes) == 2
    assert places == {"layer0": 0, "layer1": 1, "layer2": 0}


@pytest.mark.parametrize("layout", [x.name for x in KVCacheLayout if not x.is_block_compact])
def test_pages_that_are_split_by_head_are_refused(layout):
    config = plan([group([attention()] * 2)], layout)

    with pytest.raises(ConfigError, match="layer0: a page must be one run"):
        map_pages(config, allocate(config))


def test_pages_off_the_grid_are_refused():
    config = plan([group([attention(block_size=1, head_size=3, heads=1)])])

    with pytest.raises(ConfigError, match=r"16-byte grid, but has 12 bytes"):
        map_pages(config, allocate(config))
