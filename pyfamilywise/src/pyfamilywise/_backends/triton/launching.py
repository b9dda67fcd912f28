"""How a kernel is launched, and what the device can do."""

import struct
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, shared: dict[str, Any], **own: Any) -> None:
    """The kernel gets its `own` arguments, and those of the `shared` ones that it names."""
    if programs:
        arguments = {name: shared[name] for name in kernel.arg_names if name in shared} | own
        run(kernel, programs, arguments)


def run(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    with torch.cuda.device_of(next(x for x in arguments.values() if isinstance(x, Tensor))):
        kernel[(programs,)](**arguments)


def has_tensor_cores(tensor: Tensor) -> bool:
    """Triton uses them from Ampere on. Its interpreter gets bfloat16 products wrong."""
    if not tensor.is_cuda:
        return tensor.dtype is not torch.bfloat16
    return torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def ceil_div(a: int, b: int) -> int:
    """Triton's own, like its `next_power_of_2`, takes microseconds outside a kernel."""
    return -(-a // b)


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length() if least else 0


def to_bits(number: float) -> int:
    """For `from_bits`."""
    return struct.unpack("q", struct.pack("d", number))[0]
