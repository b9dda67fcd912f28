"""MNIST and CIFAR-100 as bytes, and scikit-learn's digits as a stand-in for both."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch
import torch
from torch import Tensor

from ..base.errors import DamagedDataError
from ..base.schema import Config
from .fetch import fetch


class Images(NamedTuple):
    pixels: Tensor  # uint8, (N, height, width) or (N, height, width, 3)
    labels: Tensor


def mnist_files(config: Config) -> list[Path]:
    files = []
    for name, known_hash in config.sources.hashes.items():
        path, url = Path(config.data_dir, "MNIST", "raw", name), f"{config.sources.url}/{name}.gz"
        unpack = pooch.Decompress("gzip", name)
        files += fetch([path], url, known_hash, allowed=config.download, unpack=unpack)
    return files


def cifar100_files(config: Config) -> list[Path]:
    files = [Path(config.data_dir, "cifar-100-binary", name) for name in ("train.bin", "test.bin")]
    source = config.sources
    return fetch(files, source.url, source.hash, allowed=config.download, unpack=pooch.Untar())


def _read_bytes(path: Path, header: bytes, shape: tuple[int, ...]) -> Tensor:
    size, expected = path.stat().st_size, len(header) + math.prod(shape)
    if size != expected:
        raise DamagedDataError(path, f"it has {size:,} bytes, and should have {expected:,}")
    data = np.fromfile(path, np.uint8)
    if data[: len(header)].tobytes() != header:
        raise DamagedDataError(path, f"its header is not that of an idx file of shape {shape}")
    return torch.from_numpy(data[len(header) :].reshape(shape))


def _checked_labels(path: Path, labels: Tensor, classes: int) -> Tensor:
    if (found := labels.unique().tolist()) != list(range(classes)):
        raise DamagedDataError(
            path,
            f"it has {len(found)} labels from {found[0]} to {found[-1]}, not 0 to {classes - 1}",
        )
    return labels.long()


def _read_idx(path: Path, *shape: int) -> Tensor:
    return _read_bytes(path, np.array([0x800 + len(shape), *shape], ">u4").tobytes(), shape)


@functools.lru_cache(1)
def read_mnist(*files: Path) -> tuple[Images, Images]:
    def part(pixels: Path, labels: Path, count: int) -> Images:
        return Images(
            _read_idx(pixels, count, 28, 28), _checked_labels(labels, _read_idx(labels, count), 10)
        )

    return part(files[0], files[1], 60_000), part(files[2], files[3], 10_000)


def read_cifar100(train: Path, test: Path) -> tuple[Images, Images]:
    def part(path: Path, count: int) -> Images:
        # A record is a coarse label, a fine label, and the red, green and blue planes.
        records = _read_bytes(path, b"", (count, 2 + 3 * 32 * 32))
        pixels = records[:, 2:].unflatten(1, (3, 32, 32)).permute(0, 2, 3, 1).contiguous()
        return Images(pixels, _checked_labels(path, records[:, 1], 100))

    return part(train, 50_000), part(test, 10_000)


def digits(enlarged: bool) -> tuple[Images, Images]:
    """8 x 8 handwritten digits, or the same as 32 x 32 colour images."""
    from sklearn.datasets import load_digits

    data = load_digits()
    pixels, labels = torch.from_numpy(data.images * 255 / 16).byte(), torch.from_numpy(data.target)
    if enlarged:
        pixels = (
            pixels.repeat_interleave(4, 1).repeat_interleave(4, 2)[..., None].repeat(1, 1, 1, 3)
        )
    return Images(pixels[:1280], labels[:1280]), Images(pixels[1280:], labels[1280:])
