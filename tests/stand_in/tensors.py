"""Lets the CPU do the arithmetic on the stand-in's memory, since torch's own kernels cannot run."""

import ctypes
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.stand_in.controls import library

# These only allocate or call the driver.
_NATIVE = {
    "empty",
    "empty_strided",
    "new_empty",
    "set_",
    "_local_scalar_dense",
    "swap_blocks_batch",
}
_COPIES = {"_to_copy", "copy_"}


def _over(raw, like):
    """A tensor with the type and layout of `like`, in the bytes of `raw`."""
    empty = torch.empty(0, dtype=like.dtype, device=raw.device)
    return empty.set_(raw.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def as_gpu_tensors(tensors, gpu):
    """CUDA tensors on the very bytes of CPU tensors. Those that share storage still do."""
    adopted, results = {}, []
    for tensor in tensors:
        start, size = (storage := tensor.untyped_storage()).data_ptr(), storage.nbytes()
        if start not in adopted:
            address = library().stand_in_adopt(start, size, gpu)
            array = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
            memory = SimpleNamespace(__cuda_array_interface__=array, owner=storage)
            adopted[start] = torch.as_tensor(memory, device=f"cuda:{gpu}")
        results.append(_over(adopted[start], tensor))
    return results


def _on_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not (size := (storage := value.untyped_storage()).nbytes()):
        return torch.empty(value.shape, dtype=value.dtype)
    gpu = library().stand_in_gpu_of(value.device.index)
    start = library().stand_in_reach(storage.data_ptr(), size, gpu)
    raw = torch.frombuffer((ctypes.c_char * size).from_address(start), dtype=torch.uint8)
    return _over(raw, value)


class TorchOnCpu(TorchDispatchMode):
    """In the thread that enters it, an operator waits for its stream and then runs on the CPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        gpus = [d for d in (*devices, *(t.device for t in tensors)) if d.type == "cuda"]
        plain_copy = name in _COPIES and len({(t.shape, t.dtype) for t in tensors}) == 1
        plain_copy = plain_copy and all(tensor.is_contiguous() for tensor in tensors)
        if not gpus or operator.is_view or name in _NATIVE or plain_copy:
            return operator(*args, **kwargs)
        torch.cuda.current_stream(gpus[0]).synchronize()
        result = operator(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
        if name.endswith("_"):
            return args[0]
        target = kwargs.get("device") or gpus[0]
        return tree_map(lambda r: r.contiguous().to(target) if torch.is_tensor(r) else r, result)
