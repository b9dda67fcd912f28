"""Memory straight from the system, above all for large gradients, on which page faults would cost
more than the loss itself."""

import collections
import contextlib
import mmap
import weakref

import torch
from torch import Tensor

_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
_LARGE_BYTES = 4 << 20 if _HAS_HUGE_PAGES else float("inf")
_HUGE_PAGE = 2 << 20  # Linux aligns a mapping whose size is a multiple of this.
# With fewer writes than one in this many bytes, faulting them in beats clearing the whole.
_BYTES_PER_WRITE = 400 << 10
# The pages of the last gradient that was freed. Above the 64 MB that glibc itself may keep, they
# are marked so that the system takes them back when it needs them.
_KEPT_BYTES = 64 << 20
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def is_large(like: Tensor) -> bool:
    return like.nbytes >= _LARGE_BYTES


def may_stay_sparse(like: Tensor, writes: float) -> bool:
    return writes * _BYTES_PER_WRITE < like.nbytes


def large_like(like: Tensor, writes: float) -> tuple[Tensor, bool]:
    """A tensor as from `empty_like`, for `writes` scattered writes, and whether it holds zeros."""
    size = like.nbytes
    if may_stay_sparse(like, writes):  # Only the small pages that are written will ever exist.
        return _tensor(_fresh(size, mmap.MADV_NOHUGEPAGE), like), True
    try:
        pages = _spare.pop()
    except IndexError:
        pages = None
    zeroed = pages is None or not size <= len(pages) <= 2 * size
    if pages is None or zeroed:
        pages = _fresh(size, mmap.MADV_HUGEPAGE)
    window = memoryview(pages)[:size]  # Lives for as long as the tensor's storage.
    weakref.finalize(window, _release, pages).atexit = False
    return _tensor(window, like), zeroed


def _fresh(size: int, advice: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
        pages.madvise(advice)
    return pages


def _release(pages: mmap.mmap) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Without MADV_FREE, nothing is kept.
        if len(pages) > _KEPT_BYTES:
            pages.madvise(mmap.MADV_FREE)
        _spare.append(pages)


def _tensor(buffer: mmap.mmap | memoryview, like: Tensor) -> Tensor:
    storage = torch.frombuffer(buffer, dtype=like.dtype).untyped_storage()
    strides = (like if like.is_contiguous() else torch.empty_like(like, device="meta")).stride()
    return like.new_empty(0).set_(storage, 0, like.shape, strides)
