"""Whatever changes the KV's bytes changes the namespace, and nothing else does."""

import json
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheStage

from harness import models
from strata_vllm import identity
from tests.adapter.caches import allocate, attention, group, plan

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@dataclass
class Setup:
    """One rank of a server, up to the point where its namespace is computed."""

    model: Path
    args: dict = field(default_factory=dict)
    groups: list = field(default_factory=lambda: [group([attention()] * 2)])
    cache: dict = field(default_factory=dict)
    layout: str = "LBNHC"
    kernel_block_size: int | None = None
    backend: str = "Backend"
    replicas: int = 1
    name: str | None = None

    def namespace(self):
        config = EngineArgs(str(self.model), **self.args).create_engine_config()
        kv_cache_config = replace(plan(self.groups, self.layout), **self.cache)
        caches = allocate(kv_cache_config, self.kernel_block_size)
        backend = SimpleNamespace(full_cls_name=lambda: self.backend)
        for name in caches:
            config.compilation_config.static_forward_context[name] = SimpleNamespace(
                get_attn_backend=lambda: backend,
                is_draft_layer=name == "layer1" and config.num_hash_lookahead_tokens > 0,
            )
        return identity.namespace(config, kv_cache_config, caches, self.replicas, self.name)


@pytest.fixture(autouse=True)
def own_cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))


@pytest.fixture
def copy(tmp_path, llama):
    return shutil.copytree(llama, tmp_path / "copy")


def window(tokens):
    return [group([attention()] * 2, SlidingWindowManager, sliding_window=tokens)]


def stages(*layers):
    return {"pipeline_stages": tuple(KVCacheStage(1, frozenset(own)) for own in layers)}


def test_each_factor_gives_a_namespace_of_its_own(llama):
    two = {"tensor_parallel_size": 2}
    changes = {
        "nothing": {},
        "name": {"name": "a"},
        "another name": {"name": "b"},
        "dtype": {"args": {"dtype": "float32"}},
        "KV dtype": {"args": {"kv_cache_dtype": "fp8"}},
        "override": {"args": {"hf_overrides": {"rms_norm_eps": 0.1}}},
        "rope": {"args": {"hf_overrides": DYNAMIC_ROPE}},
        "length under that rope": {"args": {"hf_overrides": DYNAMIC_ROPE, "max_model_len": 512}},
        "hash algorithm": {"args": {"prefix_caching_hash_algo": "sha256_cbor"}},
        "hash unit": {"cache": {"hash_block_size": 8}},
        "tensor parallelism": {"args": two},
        "identical ranks": {"args": two, "replicas": 2},
        "interleave": {"args": two | {"cp_kv_cache_interleave_size": 16}},
        "stages": {"cache": stages(["layer0"], ["layer1"])},
        "another partition": {"cache": stages([], ["layer0", "layer1"])},
        "block size": {"groups": [group([attention(32)] * 2)]},
        "kernel block size": {"groups": [group([attention(32)] * 2)], "kernel_block_size": 16},
        "page dtype": {"groups": [group([attention(dtype=torch.float16)] * 2)]},
        "window": {"groups": window(128)},
        "another window": {"groups": window(256)},
        "layout": {"layout": "LBHNC"},
        "backend": {"backend": "Other"},
    }
    seen = {}
    for factor, change in changes.items():
        assert seen.setdefault(Setup(llama, **change).namespace(), factor) == factor


@pytest.mark.parametrize(
    "args",
    [
        {},
        {"served_model_name": "other", "seed": 7},
        {"max_model_len": 512, "max_num_seqs": 3, "max_num_batched_tokens": 128},
        {"gpu_memory_utilization": 0.5, "enforce_eager": True},
        {"enable_prefix_caching": False, "scheduling_policy": "priority"},
        {"enable_lora": True},
        {"load_format": "safetensors"},
        {"speculative_config": NGRAM},
    ],
    ids=lambda args: "-".join(args),
)
def test_the_path_and_serving_options_do_not_count(llama, copy, args):
    (copy / "README.md").write_text("Notes")

    assert Setup(copy, args).namespace() == Setup(llama).namespace()


def test_the_size_of_the_gpu_cache_does_not_count(llama, monkeypatch):
    before = Setup(llama).namespace()
    monkeypatch.setattr("tests.adapter.caches.BLOCKS", 9)

    assert Setup(llama).namespace() == before


@pytest.mark.parametrize(("owner", "name"), [(vllm, "__version__"), (identity, "FORMAT_VERSION")])
def test_versions_count(llama, monkeypatch, owner, name):
    before = Setup(llama).namespace()
    monkeypatch.setattr(owner, name, "0.36.99")

    assert Setup(llama).namespace() != before


@pytest.mark.parametrize("name", [None, "named"])
def test_other_weights_at_the_same_path_count(copy, name):
    before = Setup(copy, name=name).namespace()
    models.llama(copy, seed=1)

    assert Setup(copy, name=name).namespace() != before


@pytest.mark.parametrize("file", ["modeling.py", "hf_quant_config.json", "processor_config.json"])
def test_code_and_settings_beside_the_weights_count(copy, file):
    before = identity.files_digest(copy, time.time_ns())
    (copy / file).write_text("{}")

    assert identity.files_digest(copy, time.time_ns()) != before


def test_shards_that_an_index_names_in_a_subfolder_count(tmp_path):
    (tmp_path / "parts").mkdir()
    index = {"weight_map": {"a": "parts/a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    digests = set()
    for content in (b"one", b"three"):
        (tmp_path / "parts/a.safetensors").write_bytes(content)
        digests.add(identity.files_digest(tmp_path, time.time_ns()))

    assert len(digests) == 2


def test_the_drafter_counts(tmp_path, llama):
    def with_drafter(seed):
        drafter = models.eagle(tmp_path / "drafter", seed)
        config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 2}
        return Setup(llama, {"speculative_config": config}).namespace()

    assert with_drafter(0) == with_drafter(0) != with_drafter(1) != Setup(llama).namespace()


def test_image_processing_counts(tmp_path):
    model = models.llava(tmp_path / "model")
    changed = {"mm_processor_kwargs": {"do_normalize": False}}

    assert Setup(model).namespace() == Setup(model).namespace() != Setup(model, changed).namespace()


def test_a_file_is_hashed_once(copy, monkeypatch):
    before = identity.files_digest(copy, time.time_ns())
    monkeypatch.delattr(identity, "_hash")

    assert identity.files_digest(copy, time.time_ns()) == before


def test_a_file_is_hashed_where_nothing_can_be_remembered(copy, monkeypatch):
    before = identity.files_digest(copy, time.time_ns())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(copy / "config.json"))

    assert identity.files_digest(copy, time.time_ns()) == before


def test_a_hub_blob_counts_by_its_name(tmp_path, monkeypatch):
    monkeypatch.delattr(identity, "_hash")
    (tmp_path / "blobs").mkdir()

    def snapshot(name, blob):
        (tmp_path / name).mkdir()
        (tmp_path / "blobs" / blob).touch()
        (tmp_path / name / "model.safetensors").symlink_to(tmp_path / "blobs" / blob)
        return identity.files_digest(tmp_path / name, 0)

    assert snapshot("one", "a" * 64) == snapshot("two", "a" * 64) != snapshot("three", "b" * 64)


def test_weights_that_changed_during_the_start_are_not_identified(copy):
    loaded_at = (copy / "model.safetensors").stat().st_ctime_ns - 1

    with pytest.raises(identity.Unidentified, match="changed while the server was starting"):
        identity.files_digest(copy, loaded_at)


def test_dummy_weights_need_a_name(llama):
    dummy = {"load_format": "dummy"}

    with pytest.raises(identity.Unidentified, match="set namespace"):
        Setup(llama, dummy).namespace()
    assert Setup(llama, dummy, name="a").namespace() != Setup(llama, name="a").namespace()


def test_xxhash_needs_a_fixed_seed(llama, monkeypatch):
    setup = Setup(llama, {"prefix_caching_hash_algo": "xxhash"})
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    with pytest.raises(identity.Unidentified, match="set PYTHONHASHSEED"):
        setup.namespace()
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert setup.namespace()
