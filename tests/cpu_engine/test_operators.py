"""The CPU engine's operators against their definitions."""

import pytest
import torch

from strata_vllm.cpu_engine.attention import attend
from strata_vllm.cpu_engine.paging import Pager


@pytest.mark.parametrize(
    ("name", "stored", "format"),
    [("auto", torch.float32, torch.float32), ("fp8", torch.uint8, torch.float8_e4m3fn)],
)
def test_tokens_land_in_their_slots_and_nowhere_else(name, stored, format):
    cache = torch.zeros(5, 16, 2, 8, dtype=stored).transpose(1, 2)
    table = torch.tensor([3, 0, 2])
    positions = torch.arange(40)
    slots = torch.cat([table[positions // 16] * 16 + positions % 16, torch.tensor([-1])])
    rows = torch.randn(41, 2, 8)
    pager = Pager(name)

    pager.write(cache, slots, rows)

    expected = rows[19:37].to(format).float().transpose(0, 1)
    assert torch.equal(pager.read(cache, table, 19, 37).float(), expected)
    assert not cache[[1, 4]].any()


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("sinks", [None, torch.tensor([0.5, -1.0, 2.0, 0.0])])
def test_attention_continues_a_prefix(window, sinks):
    queries, keys, values = torch.randn(4, 3, 8), torch.randn(2, 10, 8), torch.randn(2, 10, 8)

    attended = attend(queries, keys, values, 0.3, window, sinks)

    for head in range(4):
        for row, end in enumerate([8, 9, 10]):
            seen = slice(end - window if window else 0, end)
            weights = (0.3 * keys[head // 2, seen] @ queries[head, row]).exp()
            total = weights.sum() + (0 if sinks is None else sinks[head].exp())
            torch.testing.assert_close(
                attended[head, row], weights @ values[head // 2, seen] / total
            )
