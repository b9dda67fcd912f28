"""Between DTensors and the plain tensors that the backends take. A plain tensor is a whole one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.nn import Parameter


def replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def settled(tensor: Tensor) -> Tensor:
    """The result of a collective that may still be running has no memory for a kernel to read."""
    return tensor if type(tensor) in (Tensor, Parameter) else tensor.clone()


def local_part(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    spread = tensor if isinstance(tensor, DTensor) else replicated(tensor, mesh)
    if spread.placements != tuple(placements) or spread.device_mesh != mesh:
        spread = spread.redistribute(mesh, placements)
    return settled(spread.to_local())


def whole(tensor: Any) -> Any:
    """All of a DTensor, on every rank. Anything else is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    return local_part(tensor, tensor.device_mesh, [Replicate()] * tensor.device_mesh.ndim)


def like(input: Tensor, result: Tensor) -> Tensor:
    """A whole result, as a DTensor if the input was one."""
    return replicated(result, input.device_mesh) if isinstance(input, DTensor) else result
