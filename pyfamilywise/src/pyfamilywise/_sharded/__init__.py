"""Tensors that are spread over ranks, as DTensors.

A *shard* is one rank's range of the classes. Each rank retrieves from its shard with the ordinary
backends, and the ranks exchange a few numbers for each row. The files here import
`torch.distributed.tensor`, which is slow, so they are imported only once a DTensor has been seen.
"""


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")
