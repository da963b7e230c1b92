"""Gives vLLM 0.35 the behaviour of 0.36 that Strata relies on. On 0.36 this does nothing."""

import time
from typing import Any

from vllm.distributed.ec_transfer.ec_events import ECRemoved
from vllm.distributed.kv_events import MEDIUM_GPU
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.request import Request

from strata_vllm.vllm_compat.patching import call_after, call_before
from strata_vllm.vllm_compat.support import vllm_release

NEEDED = vllm_release() == "0.35"


def patch_engine(engine: Any) -> None:
    if NEEDED:
        # 0.35 does not tell connectors of a checkpoint, so the image would hold the cache's DRAM.
        engine.checkpoint_prepare = lambda *_, **__: "With Strata, checkpoints need vLLM 0.36"


def patch_scheduler(scheduler: Any) -> None:
    if NEEDED:
        _recover_from_failed_loads(scheduler)
        _track_unmaterialized_blocks(scheduler.kv_cache_manager)
        _add_encoder_eviction(scheduler.encoder_cache_manager)


def patch_model_runner(runner: Any) -> None:
    if NEEDED and runner.lora_config:
        _handle_preemptions_first(runner)
    if NEEDED and runner.speculator:
        _end_steps_after_the_drafter(runner)


def _recover_from_failed_loads(scheduler: Any) -> None:
    """Preempts the requests of a failed sync load, and loads nothing more for a failed request.

    0.35 only rewinds such a request. The step that is already in flight then samples from the bad
    blocks, which also stay in the prefix cache, and an async load can be tried again for ever.
    """
    Request.has_failed_kv_load = False
    Request.skip_reading_external_kv = property(
        lambda request: request.prefix_cache_hit_limit is not None or request.has_failed_kv_load
    )
    manager, rewind = scheduler.kv_cache_manager, scheduler._handle_invalid_blocks

    def mark_async_failures(result: Any) -> Any:
        for request_id in scheduler.failed_recving_kv_req_ids & scheduler.requests.keys():
            scheduler.requests[request_id].has_failed_kv_load = True
        return result

    def handle_invalid_blocks(invalid: set[int], _: dict[str, int]) -> set[str]:
        in_flight = {
            request.request_id: request.num_in_flight_tokens - request.num_stale_output_tokens
            for request in scheduler.running
        }
        failed = mark_async_failures(rewind(invalid, in_flight))
        for request in [r for r in reversed(scheduler.running) if r.request_id in failed]:
            (blocks,) = manager.get_block_ids(request.request_id)
            first = next(at for at, block in enumerate(blocks) if block in invalid)
            manager.evict_blocks(set(blocks[first:]))
            request.has_failed_kv_load = True
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        return failed

    scheduler._handle_invalid_blocks = handle_invalid_blocks
    call_after(scheduler, "_handle_failed_recving", mark_async_failures)


def _track_unmaterialized_blocks(manager: Any) -> None:
    """Those that got their hash in the step being scheduled, and so may hold no KV yet."""
    pool = manager.block_pool
    ids = pool._unmaterialized_block_ids = set()
    call_before(manager, "new_step_starts", ids.clear)
    call_before(pool, "_insert_block_hash", lambda _, block, num_tokens: ids.add(block.block_id))


def _add_encoder_eviction(cache: Any) -> None:
    def evict(mm_hash: str, report: bool) -> None:
        cache.num_free_slots += cache.freeable.pop(mm_hash)
        del cache.cached[mm_hash], cache.num_embeds_by_hash[mm_hash]
        if report:
            cache.freed.append(mm_hash)
            cache._record_event(ECRemoved([mm_hash], MEDIUM_GPU))

    cache._evict = evict


def _handle_preemptions_first(runner: Any) -> None:
    """Strata may load a LoRA adapter in that hook, which could evict one that the step uses.

    0.35 calls the hook after it has activated the step's adapters, and 0.36 before.
    """
    connector = get_kv_transfer_group()
    hook, connector.handle_preemptions = connector.handle_preemptions, lambda metadata: None

    def call_hook(output: Any) -> None:
        if output.kv_connector_metadata is not None:  # a warm-up step has none
            hook(output.kv_connector_metadata)

    call_before(runner, "add_requests", call_hook)


def _end_steps_after_the_drafter(runner: Any) -> None:
    """0.35 reports a step while its drafter may still write to blocks that a load is given next."""

    def wait_for_drafter(output: Any) -> Any:
        if hasattr(output, "copy_event"):  # only the last pipeline stage samples
            runner.output_copy_stream.wait_stream(runner.main_stream)
            output.copy_event.record(runner.output_copy_stream)
        return output

    call_after(runner, "sample_tokens", wait_for_drafter)
