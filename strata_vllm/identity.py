"""What makes stored KV reusable: a digest of everything that block hashes leave out."""

import contextlib
import dataclasses
import enum
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import blake3

from strata_vllm.storage.extent import FORMAT_VERSION

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# Besides weights, what a model's folder can hold that changes its KV.
_CODE_AND_CONFIG = re.compile(r".*\.py|(params|.*quant.*|.*processor_config|.*\.index)\.json")
# Formats that read the weights from the model's own folder.
_FOLDER_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_FOLDER_FORMATS |= {"npcache", "sharded_state", "runai_streamer", "bitsandbytes", "gguf"}
# These choose their frequencies without regard to max_model_len.
_FIXED_ROPE = {"default", "linear", "llama3", "yarn", "deepseek_yarn", "mrope"}
_BOOKKEEPING = {"_name_or_path", "_commit_hash", "transformers_version"}

# The settings that change KV, in each of vLLM's configs.
_MODEL = """dtype quantization quantization_config disable_sliding_window model_impl
    model_class_overrides runner_type convert_type code_revision"""
_CACHE = "cache_dtype prefix_caching_hash_algo kv_sharing_fast_prefill use_replayssm"
_ATTENTION = "indexer_kv_dtype use_non_causal"
_PARALLEL = "tensor_parallel_size decode_context_parallel_size cp_kv_cache_interleave_size"
_MEDIA = """mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_device_do_normalize"""


class Unidentified(Exception):
    """Stored KV could not be told apart from another model's. The message says why."""


def namespace(
    vllm_config: Any,
    kv_cache_config: Any,
    caches: Mapping[str, Any],
    replicas: int,
    name: str | None,
) -> str:
    """The same on a restart and on a replica, and different wherever the KV's bytes may differ."""
    from vllm import __version__, envs

    cache, layers = vllm_config.cache_config, vllm_config.compilation_config.static_forward_context
    if "xxhash" in cache.prefix_caching_hash_algo and "PYTHONHASHSEED" not in os.environ:
        raise Unidentified("xxhash block hashes differ on every start: set PYTHONHASHSEED")
    started_ns = int(vllm_config.instance_id)
    factors = {
        "versions": [FORMAT_VERSION, __version__],
        "name": name,
        "model": _model(vllm_config.model_config, vllm_config.load_config, started_ns, name),
        "cache": _pick(cache, _CACHE),
        "attention": _pick(vllm_config.attention_config, _ATTENTION),
        "ranks": [_pick(vllm_config.parallel_config, _PARALLEL), replicas],
        "stages": [stage.layers for stage in kv_cache_config.pipeline_stages],
        "groups": kv_cache_config.global_kv_cache_groups or kv_cache_config.kv_cache_groups,
        "hashes": [kv_cache_config.hash_block_size, vllm_config.num_hash_lookahead_tokens],
        "layout": [kv_cache_config.kv_cache_layout, envs.VLLM_SSM_CONV_STATE_LAYOUT],
        "pages": {str((tensor.shape[1:], tensor.stride()[1:])) for tensor in caches.values()},
        "backends": {layers[layer].get_attn_backend().full_cls_name() for layer in caches},
    }
    if any(getattr(layers[layer], "is_draft_layer", False) for layer in caches):
        draft = vllm_config.speculative_config
        loading = draft.draft_load_config or vllm_config.load_config
        model = _model(draft.draft_model_config, loading, started_ns, name, draft.subfolder)
        factors["draft"] = [draft.method, draft.parallel_drafting, model]
    return hashlib.sha256(json.dumps(_plain(factors), sort_keys=True).encode()).hexdigest()[:32]


def _model(
    model: Any, loading: Any, started_ns: int, name: str | None, subfolder: str | None = None
) -> list[Any]:
    try:
        weights = files_digest(_weights_path(model, loading) / (subfolder or ""), started_ns)
    except (Unidentified, OSError) as reason:
        if not name:
            raise Unidentified(
                f"the weights of {model.model} cannot be identified ({reason}); "
                "set namespace to a name that you change with them"
            ) from None
        weights = f"{model.model} {model.model_weights} {model.revision} {loading.load_format}"
    config = _plain(model.hf_config)
    ropes = set(re.findall(r'"rope_type": "(\w+)"', json.dumps(config)))
    length = None if ropes <= _FIXED_ROPE else model.max_model_len
    media = model.multimodal_config and _pick(model.multimodal_config, _MEDIA)
    return [weights, config, length, media, _pick(model, _MODEL)]


def _weights_path(model: Any, loading: Any) -> Path:
    if loading.load_format not in _FOLDER_FORMATS or model.model_weights:
        raise Unidentified(f"they come from {model.model_weights or loading.load_format!r}")
    if Path(model.model).exists():
        return Path(model.model)
    from huggingface_hub import constants

    commit = getattr(model.revision, "resolved", None)
    if not commit:
        raise Unidentified("the hub has not resolved their revision")
    cache = Path(loading.download_dir or constants.HF_HUB_CACHE)
    return cache / f"models--{model.model.replace('/', '--')}" / "snapshots" / commit


def files_digest(path: Path, loaded_after_ns: int) -> str:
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
    from vllm import envs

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
            if len(digest := remembered.read()) != 64:
                remembered.truncate(0)
                remembered.write(digest := _hash(real))
            return digest
    return _hash(real)


def _hash(file: Path) -> str:
    return blake3.blake3(max_threads=blake3.blake3.AUTO).update_mmap(file).hexdigest()


def _pick(config: Any, names: str) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names.split()}


def _plain(value: Any) -> Any:
    """As JSON can hold it, with no address or path that differs between processes."""
    if isinstance(value, type | enum.Enum):
        return repr(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _BOOKKEEPING}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict())
    if dataclasses.is_dataclass(value):
        names = " ".join(field.name for field in dataclasses.fields(value))
        return [type(value).__name__, _plain(_pick(value, names))]
    return _plain(vars(value)) if getattr(value, "__dict__", None) else repr(value)
