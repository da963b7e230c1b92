"""The digest of the weights in use, for tensors of any shape and stride."""

from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.offloader import get_offloader

from harness import has_gpu
from strata_vllm.device import open_device
from strata_vllm.protocol import BASE_MODEL
from strata_vllm.vllm_compat.weights import LiveWeights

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


def module(**tensors):
    made = torch.nn.Module()
    for name, tensor in tensors.items():
        made.register_parameter(name, torch.nn.Parameter(tensor.to(DEVICE), requires_grad=False))
    return made


def watch(model):
    runner = SimpleNamespace(
        get_model=lambda: model, get_draft_model=lambda: None, on_target_weights_replaced=int
    )
    return LiveWeights(runner, None, open_device(DEVICE, 0), rank=0)


def assert_a_change_shows(model, tensor):
    """Both to a running server and to the next start."""
    weights = watch(model)
    assert weights.changes(check_model=True) is None
    tensor[(-1,) * tensor.dim()] = -1
    assert weights.changes(check_model=True).revision == 1
    assert watch(model).as_loaded != weights.as_loaded


@pytest.mark.parametrize("view", VIEWS)
def test_a_change_to_the_last_element_of_any_parameter_shows(view):
    base = torch.arange(99.0).view(9, 11).to(DEVICE)
    parameter = VIEWS[view](base)

    assert_a_change_shows(module(empty=base[:0, 1], weight=parameter), parameter)


def test_kv_scales_count_and_each_value_gets_keys_of_its_own():
    model = module(weight=torch.ones(8))
    model.register_buffer("_k_scale", torch.tensor(1.0, device=DEVICE))
    weights, digests = watch(model), set()
    for scale in (2, 3, 1):
        model._k_scale.fill_(scale)
        digests.add(weights.changes(check_model=True).digests[BASE_MODEL])

    assert len(digests) == 3
    assert b"" in digests
    assert_a_change_shows(model, model._k_scale)


def test_weights_that_a_kernel_has_packed_count():
    model, packed = module(weight=torch.ones(0)), torch.ones(8, device=DEVICE)
    model.b12x_nvfp4_packed_weight = make_dataclass("Packed", ["values", "rows"])(packed, 1)

    assert_a_change_shows(model, packed)


def test_the_parts_of_a_shared_parameter_count():
    model, part = module(weight=torch.ones(0)), torch.ones(8, device=DEVICE)
    model.weight.partitions = {0: part}

    assert_a_change_shows(model, part)


def test_offloaded_weights_count_and_the_buffer_that_they_pass_through_does_not(monkeypatch):
    model, on_host = module(weight=torch.ones(8)), torch.ones(8)
    parameter = SimpleNamespace(_param=model.weight, _cpu_storage=on_host)
    layers = [SimpleNamespace(_param_offloaders={"weight": parameter})]
    monkeypatch.setattr(get_offloader(), "module_offloaders", layers, raising=False)
    model.weight.fill_(7)

    assert watch(model).as_loaded == watch(module(weight=torch.ones(8))).as_loaded
    assert_a_change_shows(model, on_host)


def test_scratch_space_gaps_freed_storage_and_the_order_of_loading_do_not_count():
    def load(junk, order):
        padded = torch.full((4, 8), junk, device=DEVICE)
        tensors = {"a": padded[:, :5].fill_(1), "b": torch.ones(9), "c": torch.full((8,), junk)}
        model = module(**{name: tensors[name] for name in order})
        model.c.untyped_storage().resize_(0)
        model.register_buffer("counters", torch.full((8,), junk), persistent=False)
        model.workspace = torch.full((8,), junk)
        return watch(model).as_loaded

    assert load(2.0, "abc") == load(3.0, "cba")


def test_names_shapes_and_dtypes_count():
    zeros = torch.zeros(8)
    variants = [{"a": zeros}, {"b": zeros}, {"a": zeros.view(2, 4)}, {"a": zeros.view(torch.int32)}]

    assert len({watch(module(**tensors)).as_loaded[0] for tensors in variants}) == len(variants)
