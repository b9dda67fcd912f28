"""Memory that a loop over tiles uses again and again.

glibc often cannot give a freed, aligned block to the next request of that size, so a loop that
allocated each tile afresh would hold several times the memory that it needs.
"""

import math

import torch
from torch import Tensor

from .._backends.cpu import memory


class Scratch:
    def __init__(self, device: torch.device) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """A tensor that is valid until the next one is taken."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._bytes):
            self._bytes = memory.passing_bytes(size, self._bytes.device)
        return self._bytes[:size].view(dtype).view(shape)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype is dtype else self.empty(dtype, *tensor.shape).copy_(tensor)
