"""Takes over the files of release 0.1.0, which left no manifests.

Their namespace is computed as that release did it, from the weights' folder and a short list of
settings. The new manifest then points at that namespace, so no extent changes, and this runs once.
Nothing else knows the old identity.
"""

import contextlib
import fcntl
import hashlib
import json
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import blake3
import vllm
from huggingface_hub import constants
from vllm import envs
from vllm.model_executor.model_loader.weight_utils import filter_files_not_needed_for_inference

from strata_vllm import logger
from strata_vllm.storage.manifest import Manifest
from strata_vllm.vllm_compat.identity.rank import HASH_SEED, Rank
from strata_vllm.vllm_compat.identity.settings import rope_length
from strata_vllm.vllm_compat.identity.values import Unidentified, digest, pick

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# Besides weights, what a model's folder can hold that changes its KV.
_CODE_AND_CONFIG = re.compile(r".*\.py|(params|.*quant.*|.*processor_config|.*\.index)\.json")
# Formats that read the weights from the model's own folder.
_FOLDER_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_FOLDER_FORMATS |= {"npcache", "sharded_state", "runai_streamer", "bitsandbytes", "gguf"}
# Each is a checkpoint that some load format picks. A file belongs to the first that it matches.
_CHECKPOINTS = "consolidated*.safetensors model-rank-*.safetensors *.safetensors *.bin *.pt"

# The settings that 0.1.0 counted, in each of vLLM's configs.
_MODEL = """dtype quantization quantization_config disable_sliding_window model_impl
    model_class_overrides runner_type convert_type code_revision"""
_CACHE = "cache_dtype prefix_caching_hash_algo kv_sharing_fast_prefill use_replayssm"
_ATTENTION = "indexer_kv_dtype use_non_causal"
_PARALLEL = "tensor_parallel_size decode_context_parallel_size cp_kv_cache_interleave_size"
_MEDIA = """mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_device_do_normalize"""
# More that it saw in the cache's specs or the drafter's config.
_IMPLIED = """num_hash_lookahead_tokens max_model_len VLLM_SSM_CONV_STATE_LAYOUT VLLM_MLA_DISABLE
    kv_cache_dtype_skip_layers sliding_window_cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype
    method custom_method parallel_drafting kv_cache_dtype attention_backend"""
# vLLM sets these by itself, for the model or the GPU, so a value is no sign of another set-up.
_RESOLVED = """worker_cls all2all_backend enable_expert_parallel mori_ep_v2 flash_attn_version
    use_trtllm_attention flashinfer_paged_backend minimax_m3_msa_decode_backend
    indexer_logits_dtype indexer_sparse_logits sparse_mla_force_mqa use_kda_recoverssm
    linear_backend moe_backend monokernel sparse_indexer_topk_backend backend prefill_backend
    ssu_algorithm enable_stochastic_rounding stochastic_rounding_philox_rounds
    mm_encoder_attn_backend canvas_length model_options draft_tensor_parallel_size
    draft_decode_context_parallel_size speculator_options"""
# These do not show that the server computes anything in another way.
_INCIDENTAL = "VLLM_PLUGINS TRITON_F32_DEFAULT"
_COUNTED = f"{_MODEL} {_CACHE} {_ATTENTION} {_PARALLEL} {_MEDIA} {_IMPLIED}"
_ACCOUNTED_FOR = f"{_COUNTED} {_RESOLVED} {_INCIDENTAL}".split()


def adopt(
    rank: Rank, factors: dict[str, str], stored: Set[str], manifests: Mapping[str, Manifest]
) -> str | None:
    """The namespace that 0.1.0 gave this rank, if its files are free to take and can be trusted."""
    free = set(stored) - manifests.keys()
    for other in manifests.values():
        # Under another hash seed all keys differ, so two such servers can share one namespace.
        if other.factors | {HASH_SEED: ""} != factors | {HASH_SEED: ""}:
            free -= set(other.namespaces)
    if not free:
        return None
    try:
        if (namespace := _namespace(rank)) not in free:
            raise Unidentified("they are of other weights, other settings or another vLLM")
        _check_unambiguous(rank)
    except (Unidentified, OSError, ValueError, LookupError, TypeError) as reason:
        logger.warning("Strata does not use the files that have no manifest: %s.", reason)
        return None
    return namespace


def _check_unambiguous(rank: Rank) -> None:
    """Raises if a server with other KV could have written to the same namespace."""
    unseen = [name for name in rank.settings if "hf_config." not in name]
    if unseen := [name for name in unseen if name.rpartition(".")[2] not in _ACCOUNTED_FOR]:
        raise Unidentified(f"they do not say whether they were made with {', '.join(unseen)}")
    model, loading = rank.vllm_config.model_config, rank.vllm_config.load_config
    if rank.name and (loading.load_format not in _FOLDER_FORMATS or model.model_weights):
        return  # the name stood for the weights
    modules = (module for own in rank.models for module in own.modules())
    sources = [source for module in modules for source in vars(module).get("secondary_weights", ())]
    if any(source.model_or_path != model.model or source.subfolder for source in sources):
        raise Unidentified("they do not cover the weights outside the model's top folder")
    if "pattern" in loading.model_loader_extra_config:
        raise Unidentified("they do not say which pattern picked the weights")
    folder, patterns = _weights_path(model, loading), _CHECKPOINTS.split()
    files = filter_files_not_needed_for_inference([file.name for file in folder.glob("*")])
    found = {next((p for p in patterns if Path(file).match(p)), None) for file in files} - {None}
    if len(found) > 1 and not sources:
        raise Unidentified(f"they do not say which of the checkpoints in {folder} was loaded")


def _namespace(rank: Rank) -> str:
    config, kv_cache_config, name = rank.vllm_config, rank.kv_cache_config, rank.name
    # The time of the start. Ray's data-parallel backend adds `_dp` and the engine's rank.
    started_ns = int(config.instance_id.partition("_")[0])
    factors = rank.cache_shape | {
        "versions": [1, vllm.__version__],
        "name": name,
        "model": _model(config.model_config, config.load_config, started_ns, name),
        "cache": pick(config.cache_config, _CACHE),
        "attention": pick(config.attention_config, _ATTENTION),
        "ranks": [pick(config.parallel_config, _PARALLEL), rank.identical_ranks],
        "hashes": [kv_cache_config.hash_block_size, config.num_hash_lookahead_tokens],
        "layout": [kv_cache_config.kv_cache_layout, envs.VLLM_SSM_CONV_STATE_LAYOUT],
    }
    if rank.draft_has_kv:
        draft = config.speculative_config
        loading = draft.draft_load_config or config.load_config
        model = _model(draft.draft_model_config, loading, started_ns, name, draft.subfolder)
        factors["draft"] = [draft.method, draft.parallel_drafting, model]
    return digest(factors)


def _model(
    model: Any, loading: Any, started_ns: int, name: str | None, subfolder: str | None = None
) -> list[Any]:
    try:
        weights = _files_digest(_weights_path(model, loading) / (subfolder or ""), started_ns)
    except (Unidentified, OSError) as reason:
        if not name:
            raise Unidentified(f"the weights cannot be matched with them ({reason})") from None
        weights = f"{model.model} {model.model_weights} {model.revision} {loading.load_format}"
    media = model.multimodal_config and pick(model.multimodal_config, _MEDIA)
    return [weights, model.hf_config, rope_length(model), media, pick(model, _MODEL)]


def _weights_path(model: Any, loading: Any) -> Path:
    if loading.load_format not in _FOLDER_FORMATS or model.model_weights:
        raise Unidentified(f"they come from {model.model_weights or loading.load_format!r}")
    if Path(model.model).exists():
        return Path(model.model)
    commit = getattr(model.revision, "resolved", None)
    if not commit:
        raise Unidentified("the hub has not resolved their revision")
    cache = Path(loading.download_dir or constants.HF_HUB_CACHE)
    return cache / f"models--{model.model.replace('/', '--')}" / "snapshots" / commit


def _files_digest(path: Path, loaded_after_ns: int) -> str:
    """Of the content of a weights file, or of a folder's weights, code and configuration."""
    files = {path} if path.is_file() else set(path.iterdir())
    for index in [file for file in files if file.name.endswith(".index.json")]:
        files |= {path / part for part in json.loads(index.read_bytes())["weight_map"].values()}
    weights = {file for file in files if file.suffix in _WEIGHT_SUFFIXES and file.is_file()}
    if not weights:
        raise Unidentified(f"{path} holds no weights file")
    files = weights | {file for file in files if _CODE_AND_CONFIG.fullmatch(file.name)}
    parts = [(file.name, _file_digest(file, loaded_after_ns)) for file in sorted(files)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _file_digest(file: Path, loaded_after_ns: int) -> str:
    real = file.resolve()
    if real.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", real.name):
        return real.name  # the hub names a blob by its content
    status = real.stat()
    if max(status.st_ctime_ns, file.lstat().st_ctime_ns) > loaded_after_ns:
        raise Unidentified(f"{file} changed while the server was starting")
    stamp = real, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    memo = Path(envs.VLLM_CACHE_ROOT, "strata", hashlib.sha256(repr(stamp).encode()).hexdigest())
    with contextlib.suppress(OSError):  # with nowhere to remember it, every start hashes
        memo.parent.mkdir(0o700, parents=True, exist_ok=True)
        with memo.open("a+") as remembered:
            fcntl.flock(remembered, fcntl.LOCK_EX)  # one rank hashes, and the others wait
            remembered.seek(0)
            if len(known := remembered.read()) != 64:
                remembered.truncate(0)
                remembered.write(known := _hash(real))
            return known
    return _hash(real)


def _hash(file: Path) -> str:
    return blake3.blake3(max_threads=blake3.blake3.AUTO).update_mmap(file).hexdigest()
