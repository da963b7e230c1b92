"""vLLM's block pool and block tables, as the scheduler half's `GpuPool`."""

import os
from collections.abc import Iterable
from typing import Any

from strata_vllm.scheduler.request import Request
from strata_vllm.vllm_compat.request_options import set_cache_salt


class VllmPool:
    def __init__(self, manager: Any, requests: dict[str, tuple[Any, Request]]) -> None:
        self._pool, self._requests = manager.block_pool, requests
        self._managers = manager.coordinator.single_type_managers

    def blocks(self, request_id: str, group: int, first: int, stop: int) -> list[int]:
        table = self._managers[group].req_to_blocks.get(request_id, ())[first:stop]
        return [block.block_id for block in table] + [0] * (stop - first - len(table))

    def is_cached(self, group: int, block_hash: bytes) -> bool:
        return self._pool.get_cached_block(block_hash, [group]) is not None

    def num_free_blocks(self) -> int:
        return self._pool.get_num_free_blocks()

    def pin(self, blocks: list[int]) -> None:
        self._pool.touch([self._pool.blocks[block] for block in blocks])

    def unpin(self, blocks: list[int]) -> None:
        self._pool.free_blocks(self._pool.blocks[block] for block in reversed(blocks))

    def replace(self, request_id: str, group: int, first: int, blocks: list[int]) -> None:
        manager, stop = self._managers[group], first + len(blocks)
        table = manager.req_to_blocks[request_id]
        self.pin(blocks)
        self._pool.free_blocks(reversed(table[first:stop]))
        table[first:stop] = [self._pool.blocks[block] for block in blocks]
        # vLLM has hashed them already, and must not do so again.
        manager.num_cached_block[request_id] = stop

    def evict_all(self) -> None:
        self._pool.evict_blocks({b.block_id for b in self._pool.blocks if b.block_hash})

    def isolate(self, request_id: str) -> None:
        set_cache_salt(self._requests[request_id][0], os.urandom(16).hex())

    def evict_unscheduled(self, scheduled: Iterable[str]) -> None:
        """Drops the hashes that this step gave to blocks which none of its requests holds.

        vLLM hashes a block when it schedules it, and keeps the hash if priority scheduling then
        preempts the request out of that same step.
        """
        unwritten = set(self._pool._unmaterialized_block_ids)
        for request_id in scheduled if unwritten else ():
            for manager in self._managers:
                table = manager.req_to_blocks.get(request_id, ())
                unwritten.difference_update(block.block_id for block in table)
        self._pool.evict_blocks(unwritten)
