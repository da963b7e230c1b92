"""The digest of the weights in use, for tensors of any shape and stride."""

from types import SimpleNamespace

import pytest
import torch

from harness import has_gpu
from strata_vllm.adapter.weights import LiveWeights
from strata_vllm.device import open_device

DEVICE = "cuda" if has_gpu() else "cpu"
VIEWS = {
    "one element with a stride": lambda base: base[:1, 3],
    "one element in two dimensions": lambda base: base[:1, 4:5],
    "no dimensions": lambda base: base[2, 2],
    "a column": lambda base: base[:, 5],
    "transposed": lambda base: base.t(),
    "expanded": lambda base: base[1, :1].expand(7, 3),
    "off the 16-byte grid": lambda base: base.view(-1)[1:],
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_change_to_the_last_element_of_any_parameter_shows(view):
    base = torch.arange(99.0).view(9, 11).to(DEVICE)
    parameter = VIEWS[view](base)
    model = SimpleNamespace(parameters=lambda: [base[:0, 1], parameter])
    runner = SimpleNamespace(
        get_model=lambda: model, get_draft_model=lambda: None, on_target_weights_replaced=int
    )
    weights = LiveWeights(runner, None, open_device(DEVICE, 0), rank=0)
    assert weights.changes(check_model=True) is None
    parameter[(-1,) * parameter.dim()] = -1
    assert weights.changes(check_model=True).revision == 1
