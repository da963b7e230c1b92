"""vLLM's NCCL weight transfer with a file for a wire. Name `Extension` to have it imported."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine


@dataclass
class Chunk:
    path: str
    half: int


class FileTransfer(NCCLWeightTransferEngine):
    update_info_cls = Chunk

    def receive_weights(self, chunk):
        self.model.load_weights(list(load_file(chunk.path).items())[chunk.half :: 2])


class Extension:
    pass


WeightTransferEngineFactory.register_engine("file", FileTransfer)
