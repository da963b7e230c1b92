"""Makes any access to a sleeping engine's tensors crash, as it does on a GPU."""

import ctypes
import mmap
from collections.abc import Iterable

from torch import Tensor

from strata_vllm.device.pages import round_up

_PROT_NONE = 0
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect


class Unreadable:
    """Protects the memory pages that lie wholly within the tensors. Other data shares the rest."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Held, so that protected memory is never handed back to the allocator.
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._protect(_PROT_NONE)

    def restore(self) -> None:
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)

    def _protect(self, access: int) -> None:
        for storage in self._storages:
            start = round_up(storage.data_ptr(), mmap.PAGESIZE)
            size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0 and _mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), access):
                raise OSError(ctypes.get_errno(), "mprotect failed")
