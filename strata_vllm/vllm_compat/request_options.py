"""What a client's `kv_transfer_params` say about storing a request's KV."""

import json
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens

_STORE_LIMITS = "max_offload_tokens", "lmcache.max_offload_tokens"
_TAG = "lmcache.tag."


def set_cache_salt(request: Any, salt: str) -> None:
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def salt_with_tags(request: Any) -> None:
    """Clients that were written for LMCache keep tenants apart by its tags."""
    params = request.kv_transfer_params or {}
    if tags := sorted((key, str(params[key])) for key in params if str(key).startswith(_TAG)):
        set_cache_salt(request, json.dumps([request.cache_salt, tags]))


def store_limit(request: Any) -> int | None:
    params = request.kv_transfer_params or {}
    # Streamed input rewrites tokens that already have hashes.
    if request.resumable or params.get("lmcache.skip_save"):
        return 0
    limits = [params[key] for key in _STORE_LIMITS if params.get(key) is not None]
    # A limit that is not a valid number counts as 0, since its sender wanted to store less.
    return min(
        (get_max_offload_tokens({"max_offload_tokens": limit}) or 0 for limit in limits),
        default=None,
    )
