"""Everything on one rank that decides the KV's bytes and that block hashes leave out."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from strata_vllm.storage.extent import FORMAT_VERSION
from strata_vllm.storage.manifest import WEIGHTS
from strata_vllm.vllm_compat.identity.files import counted_files
from strata_vllm.vllm_compat.identity.settings import counted_settings
from strata_vllm.vllm_compat.identity.values import Unidentified, digest

HASH_SEED = "PYTHONHASHSEED"


@dataclass
class Rank:
    vllm_config: Any
    kv_cache_config: Any
    caches: Mapping[str, Any]
    # How many ranks hold the same KV, and share their files.
    identical_ranks: int
    # Strata's `namespace` setting.
    name: str | None
    # The model and its drafter, and a digest of each one's tensors.
    models: list[Any]
    weights: list[bytes]

    @property
    def layers(self) -> list[Any]:
        modules = self.vllm_config.compilation_config.static_forward_context
        return [modules[name] for name in self.caches]

    @property
    def draft_has_kv(self) -> bool:
        return any(getattr(layer, "is_draft_layer", False) for layer in self.layers)

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        return counted_settings(self.vllm_config, self.draft_has_kv)

    @property
    def cache_shape(self) -> dict[str, Any]:
        config = self.kv_cache_config
        return {
            # vLLM 0.35 lacks both fields. There each rank's own groups say which layers it has.
            "stages": [getattr(stage, "layers", None) for stage in config.pipeline_stages],
            "groups": getattr(config, "global_kv_cache_groups", ()) or config.kv_cache_groups,
            "pages": {str((cache.shape[1:], cache.stride()[1:])) for cache in self.caches.values()},
            "backends": {layer.get_attn_backend().full_cls_name() for layer in self.layers},
        }

    def factors(self) -> dict[str, str]:
        """What goes into the namespace, by name. Stable across restarts, and free of secrets."""
        self._check()
        config, used = self.kv_cache_config, 2 if self.draft_has_kv else 1
        factors = {
            WEIGHTS: digest([weights.hex() for weights in self.weights[:used]]),
            "vLLM version": vllm.__version__,
            "file format": str(FORMAT_VERSION),
            # ROCm's device type is cuda too.
            "platform": current_platform.device_name,
            "identical ranks": str(self.identical_ranks),
            "KV layout": str(config.kv_cache_layout),
            "hash block size": str(config.hash_block_size),
        }
        factors |= {f"KV cache {part}": digest(value) for part, value in self.cache_shape.items()}
        if self.name:
            factors["namespace setting"] = digest(self.name)
        # It changes every block hash. Counting it lets a cold start say so.
        if HASH_SEED in os.environ:
            factors[HASH_SEED] = digest(os.environ[HASH_SEED])
        if self.vllm_config.model_config.multimodal_config:
            factors["transformers version"] = version("transformers")  # its processors
        if envs.VLLM_BATCH_INVARIANT:
            factors |= {"device": current_platform.get_device_name(), "torch": version("torch")}
        try:
            return factors | counted_files(self.vllm_config, self.models[:used]) | self.settings
        except (OSError, ValueError) as error:
            raise Unidentified(f"a file of the model cannot be read again: {error}") from None

    def _check(self) -> None:
        algorithm = self.vllm_config.cache_config.prefix_caching_hash_algo
        if "xxhash" in algorithm and HASH_SEED not in os.environ:
            raise Unidentified(f"xxhash block hashes differ on every start: set {HASH_SEED}")
        engram = self.vllm_config.engram_config
        if engram and (engram.disk_offload or engram.peer_group_size) and not self.name:
            raise Unidentified(
                "the Engram tables are not all in this server's memory; "
                "set namespace to a name that you change with them"
            )
