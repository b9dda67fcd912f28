"""torchvision's ResNet18, without the taps that never meet a pixel of a 32 x 32 image.

A tap is one position of a convolution's kernel. The last stage's output is 1 x 1, so its 3 x 3
kernels mostly multiply padding. Those weights, most of the network's, have no gradient and no effect.
"""

import torch
import torchvision
from torch import Tensor, nn


class _OnePixel(nn.Module):
    """A convolution whose output is one pixel, as a product with the taps that it uses."""

    def __init__(self, convolution: nn.Conv2d, side: int) -> None:
        super().__init__()
        first = int(convolution.padding[0])
        kernel = convolution.weight.detach().permute(0, 2, 3, 1)
        used = kernel[:, first : first + side, first : first + side]
        self.side, self.weight = used.shape[1], nn.Parameter(used.flatten(1).clone())

    def forward(self, x: Tensor) -> Tensor:
        pixels = x[:, :, : self.side, : self.side].permute(0, 2, 3, 1).flatten(1)
        return nn.functional.linear(pixels, self.weight)[:, :, None, None]


class _LeftOut(nn.Module):
    """The norm of the weights that were left out, since DoG's first step grows with the norm of all."""

    def __init__(self, norm: Tensor) -> None:
        super().__init__()
        self.norm = nn.Parameter(norm)

    def forward(self, features: Tensor) -> Tensor:
        return features + 0 * self.norm  # Like those weights, it gets a gradient of zero.


def _squared_norm(model: nn.Module) -> Tensor:
    return torch.stack([p.detach().double().square().sum() for p in model.parameters()]).sum()


def resnet18(classes: int) -> nn.Sequential:
    model = torchvision.models.resnet18(num_classes=classes)
    whole = _squared_norm(model)
    first, second = model.layer4
    first.conv1, first.downsample[0] = _OnePixel(first.conv1, 2), _OnePixel(first.downsample[0], 2)
    first.conv2, second.conv1, second.conv2 = (
        _OnePixel(convolution, 1) for convolution in (first.conv2, second.conv1, second.conv2)
    )
    left_out = _LeftOut((whole - _squared_norm(model)).sqrt().float())
    *body, _, head = model.children()  # The mean over one pixel is that pixel.
    return nn.Sequential(*body, nn.Flatten(), left_out, head)
