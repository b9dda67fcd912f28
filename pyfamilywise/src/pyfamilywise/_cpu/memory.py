"""Memory for large gradients, on which page faults cost more than the loss itself."""

import contextlib
import mmap

import torch
from torch import Tensor

# Below this size the C library recycles its blocks, which then fault no more.
_FRESH_BYTES = 32 << 20 if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")
# Faulting in one small page costs about as much as clearing this many bytes of huge pages.
_FAULT_BYTES = 64 << 10


def is_fresh(like: Tensor) -> bool:
    return like.nbytes >= _FRESH_BYTES


def fresh_zeros(like: Tensor, writes: float) -> Tensor:
    """Zeros from the operating system, shaped as `like`, for about `writes` scattered writes.

    With few writes, only the small pages that are written ever exist. Otherwise it uses huge pages.
    """
    pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
        few = writes * _FAULT_BYTES < like.nbytes
        pages.madvise(mmap.MADV_NOHUGEPAGE if few else mmap.MADV_HUGEPAGE)
    storage = torch.frombuffer(pages, dtype=like.dtype).untyped_storage()
    strides = torch.empty_like(like, device="meta").stride()
    return like.new_empty(0).set_(storage, 0, like.shape, strides)
