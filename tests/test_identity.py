"""Whatever changes the KV's bytes changes the namespace, and nothing else does."""

import dataclasses
import json
import os
import shutil
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
import vllm
import vllm.config
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheStage

from harness import models
from strata_vllm import logger
from strata_vllm.storage import manifest
from strata_vllm.storage.extent import FileId
from strata_vllm.storage.folder import Folder
from strata_vllm.vllm_compat.identity import migration
from strata_vllm.vllm_compat.identity.classification import COUNTED, HARMLESS, ROUNDING
from strata_vllm.vllm_compat.identity.namespace import open_namespace
from strata_vllm.vllm_compat.identity.rank import Rank
from strata_vllm.vllm_compat.identity.values import Unidentified
from strata_vllm.vllm_compat.support import SUPPORTED_VLLM, vllm_release
from tests.vllm_compat.caches import allocate, attention, group, plan

# Listed for an older vLLM. The newest no longer has them.
DROPPED = {"VLLM_LOOPBACK_IP"}
STAGES_LIST_LAYERS = vllm_release() != "0.35"
ALONE = SimpleNamespace(world_size=1, rank_in_group=0, broadcast_object=lambda value, src: value)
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
    weights: tuple = (b"model", b"drafter")
    modules: tuple = ()

    def rank(self):
        config = EngineArgs(str(self.model), **self.args).create_engine_config()
        kv_cache_config = replace(plan(self.groups, self.layout), **self.cache)
        caches = allocate(kv_cache_config, self.kernel_block_size)
        backend = SimpleNamespace(full_cls_name=lambda: self.backend)
        for name in caches:
            config.compilation_config.static_forward_context[name] = SimpleNamespace(
                get_attn_backend=lambda: backend,
                is_draft_layer=name == "layer1" and config.num_hash_lookahead_tokens > 0,
            )
        loaded = [torch.nn.ModuleList(self.modules)], list(self.weights)
        return Rank(config, kv_cache_config, caches, self.replicas, self.name, *loaded)

    def namespace(self, *folders):
        return open_namespace(self.rank(), folders, ALONE)


def on_ranks(setups, *folders):
    """The namespace that each rank of one server gets, or its reason for having none."""
    barrier, sent = Barrier(len(setups), timeout=60), {}

    def run(number, rank):
        def broadcast_object(value, src):
            sent[number] = value
            barrier.wait()
            value = sent[src]
            barrier.wait()
            return value

        world = SimpleNamespace(
            world_size=len(setups), rank_in_group=number, broadcast_object=broadcast_object
        )
        try:
            return open_namespace(rank, folders, world)
        except Unidentified as reason:
            return str(reason)

    with ThreadPoolExecutor(len(setups)) as pool:
        return list(pool.map(run, range(len(setups)), [setup.rank() for setup in setups]))


def put_extent(disk, namespace):
    """Only its name is looked at."""
    with Folder(disk).create(str(FileId("0" * 32, namespace, 0)), 0, 1.0):
        return namespace


def put_old_extent(disk, setup):
    """`tests/engine/test_migration.py` proves that the first release chose this namespace."""
    return put_extent(disk, migration._namespace(setup.rank()))


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: lines.append(text % values))
    return lines


@pytest.fixture(autouse=True)
def own_cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))


@pytest.fixture
def copy(tmp_path, llama):
    return shutil.copytree(llama, tmp_path / "copy")


def window(tokens):
    return [group([attention()] * 2, SlidingWindowManager, sliding_window=tokens)]


def stages(*layers):
    details = [[frozenset(own)] if STAGES_LIST_LAYERS else [] for own in layers]
    return {"pipeline_stages": tuple(KVCacheStage(1, *own) for own in details)}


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
        "block size": {"groups": [group([attention(32)] * 2)]},
        "kernel block size": {"groups": [group([attention(32)] * 2)], "kernel_block_size": 16},
        "page dtype": {"groups": [group([attention(dtype=torch.float16)] * 2)]},
        "window": {"groups": window(128)},
        "another window": {"groups": window(256)},
        "layout": {"layout": "LBHNC"},
        "backend": {"backend": "Other"},
        "weights": {"weights": (b"other",)},
        "window replay": {"args": {"swa_bounded_replay": False}},
        "state dtype": {"args": {"mamba_ssm_cache_dtype": "float16"}},
        "a nested config": {"args": {"attention_config": {"use_prefill_query_quantization": True}}},
        "a platform's own config": {"args": {"additional_config": {"a": 1}}},
        "adapters on embeddings": {
            "args": {"enable_lora": True, "enable_lora_embedding_modules": True}
        },
    }
    if STAGES_LIST_LAYERS:
        changes["another partition"] = {"cache": stages([], ["layer0", "layer1"])}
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
        {"num_gpu_blocks_override": 99, "cpu_offload_gb": 1, "trust_remote_code": True},
        {"master_port": 1234, "download_dir": "/elsewhere", "enable_mfu_metrics": True},
        {"async_scheduling": False, "optimization_level": 0},
        {"data_parallel_size": 2},
    ],
    ids=lambda args: "-".join(args),
)
def test_the_path_and_serving_options_do_not_count(llama, copy, args):
    for unread in ("README.md", "optimizer.pt", "train.py", "old.index.json", "quant_log.json"):
        (copy / unread).write_text("Notes")

    assert Setup(copy, args).namespace() == Setup(llama).namespace()


def test_the_size_of_the_gpu_cache_does_not_count(llama, monkeypatch):
    before = Setup(llama).namespace()
    monkeypatch.setattr("tests.vllm_compat.caches.BLOCKS", 9)

    assert Setup(llama).namespace() == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (vllm, "__version__"),
        (Rank.factors.__globals__, "FORMAT_VERSION"),
        (current_platform, "device_name"),
    ],
    ids=["vllm", "format", "platform"],
)
def test_versions_and_the_platform_count(llama, monkeypatch, owner, name):
    rank = Setup(llama).rank()
    before = rank.factors()
    (monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr)(owner, name, "other")

    assert rank.factors() != before


def listed(owner):
    tables = (COUNTED, ROUNDING, *HARMLESS.values())
    return sorted(name for table in tables for name in table.get(owner, "").split())


def test_every_field_and_variable_of_vllm_is_classed_once():
    """After an upgrade of vLLM, read what the new ones do, and list them."""
    is_newest = vllm_release() == SUPPORTED_VLLM[-1]

    def assert_listed(owner, names):
        own = [name for name in listed(owner) if name not in DROPPED or not is_newest]
        # An older vLLM lacks some of the listed names.
        assert [name for name in own if is_newest or name in names] == sorted(names), owner

    assert_listed("envs", envs.environment_variables)
    configs, seen = [vllm.config.VllmConfig], {"envs"}
    for config in configs:
        seen.add(owner := config.__name__)
        assert_listed(owner, [field.name for field in dataclasses.fields(config)])
        for name in config.__dataclass_fields__.keys() & COUNTED.get(owner, "").split():
            kinds = [config.__dataclass_fields__[name].type]
            for kind in kinds:
                kinds += typing.get_args(kind)
                if isinstance(kind, type) and listed(kind.__name__) and kind not in configs:
                    configs.append(kind)
    owners = {owner for table in (COUNTED, *HARMLESS.values()) for owner in table}
    assert owners - seen == (set() if is_newest else {"AmdKernelsConfig"})


@pytest.mark.parametrize(
    ("variable", "value", "counts"),
    [
        ("VLLM_BATCH_INVARIANT", "1", True),
        ("VLLM_BATCH_INVARIANT", "0", False),
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1", True),
        ("VLLM_FLOAT32_MATMUL_PRECISION", "medium", True),
        ("VLLM_FP8_MOE_REQUANT", "no such choice", True),
        ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1", True),
        ("PYTHONHASHSEED", "7", True),
        ("VLLM_PORT", "1234", False),
        ("VLLM_LOGGING_LEVEL", "ERROR", False),
        ("VLLM_SERVICE_HOST", "as Kubernetes sets it", False),
    ],
)
def test_variables(llama, monkeypatch, variable, value, counts):
    rank = Setup(llama).rank()
    before = replace(rank).factors()
    monkeypatch.setenv(variable, value)

    assert (replace(rank).factors() != before) == counts


def test_rounding_counts_only_under_batch_invariance(llama, monkeypatch):
    one, other = Setup(llama).rank(), Setup(llama).rank()
    other.vllm_config.compilation_config.custom_ops = ["+rms_norm"]
    assert replace(one).factors() == replace(other).factors()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")

    assert replace(one).factors() != replace(other).factors()


def test_what_nobody_has_classed_counts_and_stays_secret(llama, monkeypatch):
    rank = Setup(llama).rank()
    cache = rank.vllm_config.cache_config
    cache.__class__ = dataclasses.make_dataclass("Next", [("key", int, 0)], bases=(type(cache),))
    monkeypatch.setitem(envs.environment_variables, "VLLM_NEXT", lambda: os.getenv("VLLM_NEXT"))
    before = replace(rank).factors()
    cache.key = 31415926535
    monkeypatch.setenv("VLLM_NEXT", "31415926535")

    changed = dict(replace(rank).factors().items() - before.items())
    assert changed.keys() == {"cache_config.key", "VLLM_NEXT"}
    assert "31415926535" not in str(changed)


def test_a_manifest_is_private_and_holds_no_secret(llama, disk, monkeypatch):
    for variable in ("VLLM_API_KEY", "S3_SECRET_ACCESS_KEY", "VLLM_HUMMING_ONLINE_QUANT_CONFIG"):
        monkeypatch.setenv(variable, '{"key": "hush"}')
    args = {"hf_token": "hush", "hf_overrides": {"key": "hush"}, "additional_config": {"hush": 1}}
    namespace = Setup(llama, args, name="hush").namespace(disk)

    (path,) = disk.iterdir()
    assert json.loads(path.read_text())["namespaces"] == [namespace]
    assert "hush" not in path.read_text()
    assert (path.stat().st_mode & 0o777, disk.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_cold_start_names_what_differs_from_the_nearest_namespace(llama, copy, disk, warnings):
    fp8 = {"kv_cache_dtype": "fp8"}
    nearest = put_extent(disk, Setup(llama).namespace(disk))
    Setup(copy, weights=(b"another model",)).namespace(disk)
    assert warnings == []
    put_extent(disk, Setup(llama, name="a", backend="Other").namespace(disk))
    warnings.clear()

    own = Setup(copy, fp8).namespace(disk)
    expected = (
        f"{own[:8]} differs from {nearest[:8]} in: cache_config.cache_dtype (fp8, not the default)."
    )
    assert [line.endswith(expected) for line in warnings] == [True]

    put_extent(disk, own)
    assert (Setup(llama, fp8).namespace(disk), len(warnings)) == (own, 1)


def test_a_folder_that_takes_no_manifest_is_still_served(llama, warnings):
    assert Setup(llama).namespace(llama / "config.json") == Setup(llama).namespace()
    assert "cannot write its manifest" in warnings[0]


def test_manifests_without_files_do_not_pile_up(llama, disk):
    rank = Setup(llama).rank()
    kept = put_extent(disk, open_namespace(rank, [disk], ALONE))
    for name in range(20):
        open_namespace(replace(rank, name=f"run {name}"), [disk], ALONE)

    assert kept in manifest.read_all([disk])
    assert len(manifest.read_all([disk])) == 18


def test_ranks_agree_and_any_rank_s_weights_count(llama):
    def server(*weights):
        (namespace,) = set(on_ranks([Setup(llama, weights=(own,)) for own in weights]))
        return namespace

    assert len({server(b"a", b"b"), server(b"a", b"c"), server(b"b", b"a")}) == 3


def test_the_layers_that_each_stage_holds_count(llama):
    def server(*counts):
        setups = [Setup(llama, groups=[group([attention()] * count)]) for count in counts]
        (namespace,) = set(on_ranks(setups))
        return namespace

    assert server(1, 3) != server(3, 1)


def test_one_rank_that_cannot_be_identified_keeps_all_off_the_disk(llama, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    setups = [Setup(llama), Setup(llama, {"prefix_caching_hash_algo": "xxhash"})]

    assert ["set PYTHONHASHSEED" in result for result in on_ranks(setups)] == [True, True]


@pytest.mark.parametrize(
    ("kind", "trusted", "counts"),
    [("AutoProcessor", True, True), ("AutoProcessor", False, False), ("AutoModel", True, False)],
)
def test_remote_code_counts_if_vllm_runs_it(copy, kind, trusted, counts):
    (copy / "custom.py").write_text("from .helper import SCALE")
    (copy / "helper.py").write_text("SCALE = 1")
    args = {"hf_overrides": {"auto_map": {kind: "custom.Class"}}, "trust_remote_code": trusted}
    before = Setup(copy, args).namespace()
    (copy / "helper.py").write_text("SCALE = 2")

    assert (Setup(copy, args).namespace() != before) == counts


def test_the_code_of_a_layer_from_the_model_s_folder_counts(llama, tmp_path, monkeypatch):
    script, helper = tmp_path / "modeling.py", tmp_path / "helper.py"
    script.write_text("from .helper import SCALE")
    helper.write_text("SCALE = 1")
    name = "transformers_modules.tiny.modeling"
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(script)))
    setup = Setup(llama, modules=(type("Layer", (torch.nn.Module,), {"__module__": name})(),))
    namespaces = {setup.namespace()}
    for file in (script, helper):
        file.write_text(f"{file.read_text()}\nSCALE *= 2")
        namespaces.add(setup.namespace())

    assert len(namespaces) == 3


def test_the_quantization_method_s_file_counts(copy):
    rank = Setup(copy).rank()
    rank.vllm_config.quant_config = SimpleNamespace(get_config_filenames=lambda: ["quant.json"])
    (copy / "quant.json").write_text('{"group_size": 64}')
    before = rank.factors()
    (copy / "quant.json").write_text('{"group_size": 128}')

    assert rank.factors() != before


def test_the_drafter_counts(tmp_path, llama):
    def with_drafter(weights, **overrides):
        drafter = models.eagle(tmp_path / "drafter", **overrides)
        config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 2}
        return Setup(llama, {"speculative_config": config}, weights=(b"model", weights)).namespace()

    assert (
        with_drafter(b"a") == with_drafter(b"a") != with_drafter(b"b") != Setup(llama).namespace()
    )
    assert with_drafter(b"a") != with_drafter(b"a", rms_norm_eps=0.1)


def test_image_processing_counts(tmp_path):
    model = models.llava(tmp_path / "model")
    changed = {"mm_processor_kwargs": {"do_normalize": False}}

    assert Setup(model).namespace() == Setup(model).namespace() != Setup(model, changed).namespace()
    before, file = Setup(model).namespace(), model / "processor_config.json"
    file.write_text(file.read_text().replace('"do_normalize": true', '"do_normalize": false'))
    assert Setup(model).namespace() != before


def test_weights_out_of_reach_need_a_name_or_stay_off_the_disk(llama, monkeypatch):
    rank = Setup(llama).rank()
    rank.vllm_config.engram_config = vllm.config.EngramConfig(disk_offload=True)
    with pytest.raises(Unidentified, match="set namespace"):
        open_namespace(rank, [], ALONE)
    assert open_namespace(replace(rank, name="a"), [], ALONE)

    monkeypatch.setenv("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", "1")
    with pytest.raises(Unidentified, match="gets its weights later"):
        open_namespace(replace(rank, name="a"), [], ALONE)


def test_xxhash_needs_a_fixed_seed(llama, monkeypatch):
    setup = Setup(llama, {"prefix_caching_hash_algo": "xxhash"})
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    with pytest.raises(Unidentified, match="set PYTHONHASHSEED"):
        setup.namespace()
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert setup.namespace()


# Files that the first release wrote


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"name": "a"},
        {"name": "a", "args": {"load_format": "dummy"}},
        {"args": {"kv_cache_dtype": "fp8", "tensor_parallel_size": 2, "enable_lora": True}},
        {"args": {"hf_overrides": DYNAMIC_ROPE, "max_model_len": 512}},
    ],
    ids=str,
)
def test_old_files_are_taken_over_once(copy, disk, monkeypatch, change):
    for leftover in ("optimizer.pt", "training_args.bin", "rng_state.pth"):
        (copy / leftover).write_text("of a training run")
    setup = Setup(copy, **change)
    old = put_old_extent(disk, setup)

    assert setup.namespace(disk) == old != setup.namespace()
    monkeypatch.delattr(migration, "adopt")
    (copy / "optimizer.pt").unlink()
    assert setup.namespace(disk) == old


def test_old_files_go_to_one_set_of_weights_and_to_any_hash_seed(llama, disk, monkeypatch):
    old = put_old_extent(disk, Setup(llama))
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert Setup(llama).namespace(disk) == old
    monkeypatch.delenv("PYTHONHASHSEED")

    assert Setup(llama, weights=(b"other",)).namespace(disk) != old
    assert Setup(llama).namespace(disk) == old


def test_each_stage_keeps_its_own_old_files(llama, disk):
    setups = [Setup(llama), Setup(llama, backend="Other")]
    old = [put_old_extent(disk, setup) for setup in setups]

    assert on_ranks(setups, disk) == on_ranks(setups, disk) == old
    assert old[0] != old[1]


def with_secondary_weights(model_or_path, subfolder=None):
    module = torch.nn.Module()
    module.secondary_weights = [SimpleNamespace(model_or_path=model_or_path, subfolder=subfolder)]
    return {"modules": (module,)}


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("tuned.pt", {}, "which of the checkpoints"),
        ("consolidated.safetensors", {}, "which of the checkpoints"),
        ("notes", {"args": {"swa_bounded_replay": False}}, "cache_config.swa_bounded_replay"),
        ("notes", with_secondary_weights("org/audio"), "outside the model's top folder"),
    ],
)
def test_old_files_that_may_hold_other_kv_are_left(copy, disk, warnings, file, change, reason):
    (copy / file).write_text("x")
    setup = Setup(copy, **change)
    old = put_old_extent(disk, setup)

    assert setup.namespace(disk) == setup.namespace() != old
    assert reason in warnings[0]


def test_old_files_of_other_weights_are_left_and_a_broken_index_stops_nothing(copy, disk):
    old = put_old_extent(disk, Setup(copy))
    models.llama(copy, seed=1)
    assert Setup(copy).namespace(disk) != old
    (copy / "stray.index.json").write_text("[]")
    assert Setup(copy, name="a").namespace(disk) != old


def test_old_files_are_left_if_the_weights_changed_during_the_start(copy, disk, warnings):
    old, rank = put_old_extent(disk, Setup(copy)), Setup(copy).rank()
    rank.vllm_config.instance_id = str((copy / "model.safetensors").stat().st_ctime_ns - 1)

    assert open_namespace(rank, [disk], ALONE) != old
    assert "changed while the server was starting" in warnings[0]


def test_old_files_are_found_with_one_hash_of_the_weights(copy, disk, monkeypatch):
    old = put_old_extent(disk, Setup(copy))
    monkeypatch.delattr(migration, "_hash")

    assert Setup(copy).namespace(disk) == old


def test_old_files_are_found_where_no_hash_can_be_remembered(copy, disk, monkeypatch):
    old = put_old_extent(disk, Setup(copy))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(copy / "config.json"))

    assert Setup(copy).namespace(disk) == old


def test_a_hub_blob_counted_by_its_name(tmp_path, monkeypatch):
    monkeypatch.delattr(migration, "_hash")
    (tmp_path / "blobs").mkdir()

    def snapshot(name, blob):
        (tmp_path / name).mkdir()
        (tmp_path / "blobs" / blob).touch()
        (tmp_path / name / "model.safetensors").symlink_to(tmp_path / "blobs" / blob)
        return migration._files_digest(tmp_path / name, 0)

    assert snapshot("one", "a" * 64) == snapshot("two", "a" * 64) != snapshot("three", "b" * 64)
