"""The copy streams of vLLM's OffloadingConnector, on the modelled link."""

from concurrent.futures import ThreadPoolExecutor

from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyStream
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine

from benchmarks.scale.pacing import Event, Stream, Work


class PacedCopyStream(CopyStream):
    """It is used on the engine's thread, so `mover` moves the bytes as a GPU's DMA would."""

    def __init__(self, model_stream: Stream, work: Work, mover: ThreadPoolExecutor) -> None:
        self._model_stream, self._work, self._mover = model_stream, work, mover
        self._stream = Stream(model_stream.ledger)
        self._end, self._moved = Event(0), mover.submit(lambda: None)

    def wait_for_compute(self) -> None:
        self._stream.wait(self._model_stream.record())

    def make_compute_wait(self) -> None:
        self._moved.result()
        self._model_stream.wait(self._end)

    def wait_for(self, previous: PacedCopyStream) -> None:
        self._stream.wait(previous._end)

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        columns = [column[:num_ops] for column in (batch.src_ptrs, batch.dst_ptrs, batch.sizes)]
        self._stream.enqueue(self._work, columns[-1].sum())
        self._end = self._stream.record()
        self._moved = self._mover.submit(self._stream.ledger.copy, *columns)

    def abort(self) -> None:
        pass

    def done(self) -> bool:
        return self._moved.done() and self._end.query()

    def synchronize(self) -> None:
        self._moved.result()
        self._end.synchronize()

    def elapsed_seconds(self) -> None:
        return None


def install(model_stream: Stream) -> None:
    movers = {Work.TO_GPU: ThreadPoolExecutor(1), Work.FROM_GPU: ThreadPoolExecutor(1)}

    def new_stream(engine: TorchCopyEngine) -> PacedCopyStream:
        work = Work.FROM_GPU if engine.device_to_cpu else Work.TO_GPU
        return PacedCopyStream(model_stream, work, movers[work])

    TorchCopyEngine.new_stream = new_stream
