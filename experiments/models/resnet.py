"""ResNet18 (He et al., 2016) for 32 x 32 images: a 3 x 3 stem and no max-pool."""

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


def _projection(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    if inputs % 16 == 0:
        return _convolution(inputs, outputs, 1, stride)
    # The same function. With channels last and fewer of them than fill a vector, oneDNN's
    # gradient of a strided 1 x 1 convolution corrupts memory (torch 2.14).
    return nn.Sequential(nn.AvgPool2d(1, stride), *_convolution(inputs, outputs, 1, 1))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs  # Where the width doubles, the resolution halves.
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet18(classes: int, width: int, stem_stride: int) -> nn.Sequential:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        _convolution(3, width, 3, stem_stride),
        nn.ReLU(inplace=True),
        *map(_Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )
