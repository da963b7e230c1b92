"""LMCache's copies, events and stream callbacks, as asynchronous as they are on a GPU.

Its server queues a copy behind the engine's event and answers at once with an event of its own.
Each of the two processes has one stream.
"""

import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

import lmcache
import numpy as np
from lmcache.v1.platform.base.cache_context import BaseCacheContext
from lmcache.v1.platform.devices.cpu import CpuDeviceSpec

from benchmarks.scale.pacing import Event, Stream, Work

_HANDLE = struct.Struct("d")


class PacedEvents:
    """LMCache's `EventIPCBackend`. An event's handle is its moment."""

    device_type = "cpu"

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def check_event_support(self, device: object) -> None:
        pass

    def create_event(self, device: object) -> Event:
        return Event(0)

    def export_event(self, event: Event, device: object) -> bytes:
        return _HANDLE.pack(event.at)

    def import_event(self, handle: bytes, device: object) -> Event:
        return Event(*_HANDLE.unpack(handle))

    def record_event(self, event: Event, stream: object) -> None:
        event.at = self._stream.record().at

    def wait_event(self, event: Event, stream: object) -> None:
        self._stream.wait(event)

    def query_event(self, event: Event) -> bool:
        return event.query()

    def synchronize_event(self, event: Event, device: object) -> None:
        event.synchronize()


class PacedCopier:
    """Stands in for the server's CUDA kernels, and for the callbacks that follow them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._callbacks: deque[tuple[Event, tuple[str, bytes]]] = deque()

    def transfer(
        self,
        context: BaseCacheContext,
        block_ids: Sequence[Any],
        chunks: Sequence[Any],
        *,
        skip_first_n_tokens: int,
        direction: Any,
        **_: Any,
    ) -> None:
        """A chunk holds its pages by layer and then block. One that is None is left out."""
        page_bytes = context.kv_tensors[0].stride(0) * context.kv_tensors[0].element_size()
        layers = np.array(context.get_kernel_group_kv_pointer_list(0))[:, None]
        blocks = block_ids[0].numpy().reshape(len(chunks), 1, -1)
        # Addresses by [chunk, layer, block].
        gpu = layers + blocks * page_bytes
        bases = np.array([chunk.data_ptr if chunk else 0 for chunk in chunks])[:, None, None]
        dram = bases + np.arange(gpu[0].size).reshape(gpu[0].shape) * page_bytes
        first_block = context.calculate_num_blocks(skip_first_n_tokens, 0)
        wanted = (bases > 0) & (np.arange(blocks.size).reshape(blocks.shape) >= first_block)
        gpu, dram = (side[np.broadcast_to(wanted, gpu.shape)] for side in (gpu, dram))

        to_gpu, sizes = direction == type(direction).H2D, np.full(len(gpu), page_bytes)
        self._stream.enqueue(Work.TO_GPU if to_gpu else Work.FROM_GPU, sizes.sum())
        self._stream.ledger.copy(*((dram, gpu) if to_gpu else (gpu, dram)), sizes)

    def add_callback(self, stream_address: int, kind: str, payload: bytes) -> None:
        self._callbacks.append((self._stream.record(), (kind, payload)))

    def take_due_callbacks(self) -> list[tuple[str, bytes]]:
        due = []
        while self._callbacks and self._callbacks[0][0].query():
            due.append(self._callbacks.popleft()[1])
        return due


def install(stream: Stream) -> None:
    copier = PacedCopier(stream)
    CpuDeviceSpec.event_ipc_backend = PacedEvents(stream)
    BaseCacheContext.transfer_object_group = lambda *args, **named: copier.transfer(*args, **named)
    lmcache.device_ops.record_completion_on_stream = copier.add_callback
    lmcache.device_ops.drain_recorded_completions = copier.take_due_callbacks
