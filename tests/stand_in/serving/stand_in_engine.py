"""Imported by a server: the CPU engine computes, and Strata sees CUDA tensors on the second GPU."""

import os
from types import SimpleNamespace

import torch

# The CPU engine replaces these with stubs when it is imported.
_REAL = {name: getattr(torch.cuda, name) for name in ("Event", "Stream", "stream", "set_stream")}
_current_stream = torch.cuda.current_stream

from strata_vllm import connector  # noqa: E402
from strata_vllm.cpu_engine.worker import TorchCpuWorker  # noqa: E402
from tests.stand_in import controls  # noqa: E402
from tests.stand_in.tensors import as_gpu_tensors  # noqa: E402

GPU = 1


class StandInWorker(TorchCpuWorker):
    def init_device(self):
        super().init_device()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        import vllm._C_stable_libtorch  # noqa: F401  (has the batched copy)

        vars(torch.cuda).update(_REAL)
        # vLLM's runner asks for the stream of its own device, which is the CPU.
        torch.cuda.current_stream = lambda device=None: _current_stream(GPU)
        torch.cuda.set_device(GPU)
        torch.cuda.set_stream(torch.cuda.Stream())
        StrataConnector.worker = self

    def driver_counts(self):
        counts = controls.Counts.in_dll(controls.library(), "stand_in_counts")
        contexts = [gpu for gpu in (0, 1) if torch._C._cuda_hasPrimaryContext(gpu)]
        return {name: getattr(counts, name) for name, _ in counts._fields_} | {"contexts": contexts}


class StrataConnector(connector.StrataConnector):
    worker = None

    def register_kv_caches(self, kv_caches):
        on_gpu = as_gpu_tensors(kv_caches.values(), GPU)
        super().register_kv_caches(dict(zip(kv_caches, on_gpu, strict=True)))
        # Strata takes the weights from the nearest caller that has a runner, which is now this.
        weights = as_gpu_tensors(self.worker.model_runner.get_model().parameters(), GPU)
        model = torch.nn.ParameterList(torch.nn.Parameter(w, requires_grad=False) for w in weights)
        self.model_runner = SimpleNamespace(
            get_model=lambda: model,
            get_draft_model=lambda: None,
            on_target_weights_replaced=lambda: None,
        )

    def wait_for_layer_load(self, layer_name):
        super().wait_for_layer_load(layer_name)
        # Attention would be queued on this stream. It runs here, and so has to wait here.
        torch.cuda.current_stream().synchronize()
