"""Names pictures, audio, video and embeddings by their content.

An item's name goes into vLLM's block hashes. vLLM also accepts a client's id or a counter as that
name, and after a restart, or on another replica, the same one stands for other content.
"""

import functools
from typing import Any

from vllm import envs
from vllm.multimodal import hasher
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.utils.cache import LRUCache

_CONTENT = "content:"
# Prefix for a name that vLLM labels as a content hash, although it hashed a client's id.
_FROM_ID = "from-id:"
_TENSORS = "tensors:"
# More items than vLLM's prefix and encoder caches hold.
_REMEMBERED_IDS = 1 << 14


@functools.cache
def mark_hashed_ids() -> None:
    """Patches the frontend to mark hashes of ids, which the engine cannot tell from content hashes.

    vLLM hashes the id if the request has processor or decoder options, or if it is an EXIF id.
    """
    original = ProcessorInputs.get_mm_hashes

    @functools.wraps(original)
    def get_mm_hashes(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        hashes = original(inputs, *args, **kwargs)
        for modality, names in hashes.items():
            uuids = (inputs.mm_uuid_items or {}).get(modality)
            for i, item in enumerate(inputs.mm_data_items[modality].get_all_items_for_hash()):
                has_id = (uuids and uuids[i] is not None) or _has_exif_id(item)
                if has_id and names[i].startswith(_CONTENT):
                    names[i] = _FROM_ID + names[i]
        return hashes

    ProcessorInputs.get_mm_hashes = get_mm_hashes


class MediaNames:
    def __init__(self, vllm_config: Any, hash_tokens: int) -> None:
        self._config, self._hash_tokens = vllm_config, hash_tokens
        # The Rust frontend does not mark the ids that it hashes.
        self._ids_are_marked = envs.VLLM_USE_RUST_FRONTEND is False
        self._last_names = LRUCache(_REMEMBERED_IDS)

    def rename(self, request: Any) -> None:
        """Gives each item whose name may be an id a new name: the hash of its tensors.

        vLLM's prefix and encoder caches get the new name too. Under the old one they could supply
        another picture's KV, which Strata would store as this one's.
        """
        renamed_at = []
        for item in request.mm_features:
            if self._config.ec_transfer_config:
                # An encoder instance publishes its output under the name that vLLM gave it.
                item.identifier = item.identifier.replace(_FROM_ID + _CONTENT, _CONTENT)
            elif name := self._new_name(item):
                # An adapter for the encoder puts its own name first.
                item.identifier = item.identifier.removesuffix(item.mm_hash) + name
                renamed_at.append(item.mm_position.offset)
        if renamed_at:
            del request.block_hashes[self._hashes_before(min(renamed_at)) :]
            request.update_block_hashes()

    def lasting_hashes(self, request: Any) -> int | None:
        """How many block hashes come before the first item that has only an id, if there is one."""
        for item in request.mm_features:
            renamed = _TENSORS in item.identifier and not item.identifier.endswith(item.mm_hash)
            if not (renamed or self._is_content_hash(item)):
                return self._hashes_before(item.mm_position.offset)
        return None

    def _new_name(self, item: Any) -> str | None:
        if item.data is None:  # the client sent only the id of an item that vLLM has cached
            return self._last_names.get(item.mm_hash)
        # With the shared-memory processor cache, the engine gets just an address.
        if self._is_content_hash(item) or item.is_metadata_only or "address" in item.data:
            return None
        name = self._last_names[item.mm_hash] = _TENSORS + self._digest(item)
        return name

    def _is_content_hash(self, item: Any) -> bool:
        # Items that a client preprocessed, and named as it liked, skip the processor's cache.
        if item.skip_mm_cache or not self._ids_are_marked:
            return False
        return item.mm_hash.startswith(_CONTENT) or item.modality == "prompt_embeds"

    def _digest(self, item: Any) -> str:
        return hasher.MultiModalHasher.hash_kwargs(
            self._config.model_config.get_multimodal_config().mm_hasher_algorithm,
            modality=item.modality,
            fields={name: item.data[name].data for name in sorted(item.data)},
            length=item.mm_position.length,
            is_embed=item.mm_position.is_embed,
        )

    def _hashes_before(self, token: int) -> int:
        return max(0, token - self._config.num_hash_lookahead_tokens) // self._hash_tokens


def _has_exif_id(item: Any) -> bool:
    image = getattr(item, "media", item)
    return hasattr(image, "getexif") and hasher._get_image_id_bytes(image) is not None
