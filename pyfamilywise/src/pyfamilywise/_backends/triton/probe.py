"""Whether Triton can build and launch a kernel here."""

import torch
import triton
import triton.language as tl


@triton.jit
def nothing(number):
    tl.static_assert(number.dtype == tl.int32)


def probe(device: torch.device) -> None:
    """Raises if it cannot. It makes no tensor, since under a compiler that would be a fake one."""
    if (capability := torch.cuda.get_device_capability(device)) < (7, 0):
        raise RuntimeError(f"it needs compute capability 7.0, and this card has {capability}")
    with torch.cuda.device(device):
        nothing[(1,)](0)
