"""What the scheduler half needs of vLLM's block pool and block tables."""

from typing import Protocol


class GpuPool(Protocol):
    def blocks(self, request_id: str, group: int, first: int, stop: int) -> list[int]:
        """Part of a request's block table, with 0 where it has no block."""

    def is_cached(self, group: int, block_hash: bytes) -> bool:
        """Whether the GPU's prefix cache has the block."""

    def num_free_blocks(self) -> int: ...

    def pin(self, blocks: list[int]) -> None: ...

    def unpin(self, blocks: list[int]) -> None: ...

    def replace(self, request_id: str, group: int, first: int, blocks: list[int]) -> None:
        """Puts computed blocks in the table of a request that has not run, and frees its own."""

    def evict_all(self) -> None:
        """Empties the GPU's prefix cache. Running requests keep their blocks."""

    def isolate(self, request_id: str) -> None:
        """Keeps other requests from ever hitting the blocks that this one goes on to cache."""
