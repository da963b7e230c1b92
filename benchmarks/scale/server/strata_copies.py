"""A device for Strata's seam. It says that it is a GPU, so Strata takes a GPU's routes."""

from benchmarks.scale.pacing import Event, Stream, Work
from strata_vllm.device.cpu import CpuDevice, CpuStream
from strata_vllm.device.pages import Pages
from strata_vllm.vllm_compat import worker


class PacedStream(CpuStream):
    """Copies take the link's time. Kernels take only what the CPU needs to stand in for them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def copy(self, pages: Pages, to_gpu: bool, layerwise: bool = False) -> None:
        self._stream.enqueue(Work.TO_GPU if to_gpu else Work.FROM_GPU, pages[2].sum())
        self._stream.ledger.copy(*pages)

    def record(self) -> Event:
        return self._stream.record()


class PacedDevice(CpuDevice):
    is_gpu = True

    def __init__(self, model_stream: Stream) -> None:
        self._model_stream = model_stream

    def stream(self) -> PacedStream:
        return PacedStream(Stream(self._model_stream.ledger))

    def mark(self, timing: bool = False) -> Event:
        return self._model_stream.record()

    def wait(self, event: Event) -> None:
        self._model_stream.wait(event)


def install(model_stream: Stream) -> None:
    worker.open_device = lambda kind, index: PacedDevice(model_stream)
