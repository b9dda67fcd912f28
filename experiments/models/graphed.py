"""A network whose training passes are replayed as CUDA graphs, each in one launch.

On small images a GPU finishes each layer sooner than Python can launch the next.
"""

import gc
from typing import Any

import torch
from torch import Tensor, nn


class Graphed(nn.Module):
    """For training alone. A batch of another shape than the sample's takes the plain path."""

    def __init__(self, layers: nn.Module, sample: Tensor) -> None:
        super().__init__()
        self.layers, self.shape = layers, sample.shape
        before = [buffer.clone() for buffer in layers.buffers()]
        gc.collect()  # Freeing an earlier run's graphs in the middle of a capture would spoil it.
        self.replay: Any = torch.cuda.make_graphed_callables(nn.Sequential(layers), (sample,))
        for buffer, value in zip(layers.buffers(), before, strict=True):
            buffer.copy_(value)  # Its trial passes have moved batch norm's running means.

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.replay if inputs.shape == self.shape else self.layers)(inputs)
