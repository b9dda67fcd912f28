"""Batches of colour images, cut from bytes that stay on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .images import Images


class Batches:
    """Normalised batches in channels-last layout: augmented for training, plain for testing."""

    def __init__(self, train: Images, test: Images, padding: int, device: torch.device) -> None:
        self._side, self._padding = train.pixels.shape[1], padding
        counts = torch.stack(
            [torch.bincount(c.flatten(), minlength=256) for c in train.pixels.unbind(3)]
        )
        shares, values = counts.double() / counts.sum(1, keepdim=True), torch.arange(256.0).double()
        mean = shares @ values
        deviation = (shares @ values**2 - mean**2).sqrt()
        # Repeated along a line of pixels, so that normalising runs over long contiguous rows.
        self._mean, self._deviation = (
            x.float().repeat(self._side).to(device) for x in (mean, deviation)
        )
        padded = torch.nn.functional.pad(train.pixels.to(device), (0, 0, *[padding] * 4))
        # With the mirror images stored too, each line of an augmented image is one run of bytes.
        self._bytes = torch.cat([padded, padded.flip(2)]).flatten()
        self._labels = train.labels.to(device)
        self._test = Images(test.pixels.to(device), test.labels.to(device))

    def _normalised(self, lines: Tensor) -> Tensor:
        lines = lines.reshape(-1, 3 * self._side).float().sub_(self._mean).div_(self._deviation)
        return lines.view(-1, self._side, self._side, 3).permute(0, 3, 1, 2)

    def train(self, batch_size: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """One shuffled epoch of random crops, half of them flipped."""
        count, padded = len(self._labels), self._side + 2 * self._padding
        order = torch.randperm(count, generator=generator)
        image = order + count * torch.randint(2, (count,), generator=generator)
        top, left = torch.randint(2 * self._padding + 1, (2, count), generator=generator)
        line = (image * padded + top)[:, None] + torch.arange(self._side)
        starts = (3 * (line * padded + left[:, None])).to(self._bytes.device)
        labels = self._labels[order.to(self._bytes.device)]
        windows = self._bytes.unfold(0, 3 * self._side, 1)
        for batch, own in zip(starts.split(batch_size), labels.split(batch_size), strict=True):
            yield self._normalised(windows.index_select(0, batch.flatten())), own

    def test(self, batch_size: int = 250) -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, labels in zip(*(part.split(batch_size) for part in self._test), strict=True):
            yield self._normalised(pixels), labels
