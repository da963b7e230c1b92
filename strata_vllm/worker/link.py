"""Copies between DRAM slots and GPU blocks."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from strata_vllm import logger
from strata_vllm.device import Device, Event
from strata_vllm.device.pages import PageMap, Pages, page_table
from strata_vllm.protocol import Copy
from strata_vllm.worker.tally import Tally
from strata_vllm.worker.transfer import Cancelled, Transfer


class Copier:
    """A thread and a stream for one direction. The model's thread never pays for the queueing."""

    def __init__(
        self,
        device: Device,
        gpu: dict[int, PageMap],
        dram: dict[int, PageMap],
        tally: Tally,
        to_gpu: bool,
    ) -> None:
        self._gpu, self._dram, self._tally, self._to_gpu = gpu, dram, tally, to_gpu
        self._stream = device.stream()
        self._thread = ThreadPoolExecutor(1, "strata-link")

    def submit(self, transfer: Transfer, copies: list[Copy], after: Event | None = None) -> None:
        self._thread.submit(self._run, transfer, copies, after)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, transfer: Transfer, copies: list[Copy], after: Event | None) -> None:
        route = "dram_read" if self._to_gpu else "dram_write"
        size = sum(len(copy.slots) * int(self._gpu[copy.group].sizes.sum()) for copy in copies)
        try:
            if after:
                self._stream.wait(after)
            with transfer.copying(), self._tally.moving(route, size):
                self._copy(transfer, copies)
        except Cancelled:
            pass
        except Exception as error:
            logger.exception("Strata: a copy between DRAM and the GPU failed")
            self._tally.fault("device", route, f"a copy failed: {error}")
            transfer.fail()

    def _copy(self, transfer: Transfer, copies: list[Copy]) -> None:
        try:
            for layer, pages in self._layers(copies):
                if transfer.failed:
                    raise Cancelled
                self._stream.copy(pages)
                transfer.arrived(layer, pages.shape[1], self._stream.record())
        except BaseException:
            transfer.fail()
            raise
        finally:
            self._stream.record().synchronize()

    def _layers(self, copies: list[Copy]) -> Iterator[tuple[slice, Pages]]:
        for copy in copies:
            gpu = self._gpu[copy.group]
            slots, blocks = self._dram[copy.group].addresses(copy.slots), gpu.addresses(copy.blocks)
            sources, targets = (slots, blocks) if self._to_gpu else (blocks, slots)
            for layer, size in enumerate(gpu.page_bytes):
                yield slice(layer, layer + 1), page_table(sources[layer], targets[layer], size)
