"""The fused layer's retrieval in pure PyTorch, from the logits of a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _backends
from ..._linear.logits import capped, slices, top_of
from ..._linear.records import Layer, Lists, Options, Retrieved, empty_retrieved
from ..._spec import CUT, PEAK, TAU
from .linear_gradients import TILE, gradients, products

__all__ = ["gradients", "sample", "support", "top"]


def _chunks(layer: Layer, rows: Tensor, softcap: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Some of those rows, and their logits."""
    classes = len(layer.weight)
    for chunk in slices(len(rows), max(1, min(max(32, len(rows) // 16), TILE // classes))):
        logits = products(layer.input[rows[chunk]], layer.weight, layer.dtype)
        if layer.bias is not None:
            logits += layer.bias
        yield rows[chunk], capped(logits, softcap)


def _begin(layer: Layer, labels: Tensor, options: Options, draws: bool) -> tuple[Retrieved, Tensor]:
    """Results for ignored rows, and the numbers of the others."""
    out = empty_retrieved(layer, labels, options, draws)
    for tensor in (out.losses, out.normaliser, out.lists.sizes):
        tensor.zero_()
    return out, (labels != options.ignore_index).any(1).nonzero()[:, 0]


def _store_losses(
    out: Retrieved, rows: Tensor, logits: Tensor, labels: Tensor, peak: Tensor, rest: Tensor
) -> None:
    """`labels` are those rows', with -1 for padding."""
    losses = peak[:, None] - logits.gather(1, labels.clamp(0, logits.shape[1] - 1)) + rest[:, None]
    out.losses[rows] = losses.clamp_min(0).masked_fill_(labels < 0, 0)
    out.normaliser[rows] = torch.stack([peak, rest], 1)


def _store_lists(lists: Lists, rows: Tensor, chosen: Tensor, finite: Tensor) -> None:
    """`chosen` has each class's share, or says whether it has one."""
    sizes = torch.where(finite, chosen.count_nonzero(1), -1)
    lists.sizes[rows] = sizes.int()
    width = lists.classes.shape[1]
    as_bits = sizes > width
    if lists.shares is None and as_bits.any():
        padded = torch.nn.functional.pad(chosen[as_bits], (0, 32 * width - chosen.shape[1]))
        shifts = torch.arange(8, dtype=torch.uint8, device=rows.device)
        bits = (padded.view(torch.uint8).unflatten(1, (-1, 8)) << shifts).sum(2, dtype=torch.uint8)
        lists.classes[rows[as_bits]] = bits.view(torch.int32)
    counts = sizes.clamp_min(0).masked_fill_(as_bits, 0)
    row, classes = chosen.masked_fill_(counts[:, None] == 0, 0).nonzero().unbind(1)
    place = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
    lists.classes[rows[row], place] = classes.int()
    if lists.shares is not None:
        lists.shares[rows[row], place] = chosen[row, classes]


def _padded_with_minus_one(labels: Tensor, options: Options) -> Tensor:
    return labels.masked_fill(labels == options.ignore_index, -1)


def support(layer: Layer, labels: Tensor, options: Options) -> Retrieved:
    out, kept = _begin(layer, labels, options, draws=False)
    labels = _padded_with_minus_one(labels, options)
    for rows, logits in _chunks(layer, kept, options.softcap):
        state = _backends.threshold_state(logits, options.temperature)
        peak, rest = state[PEAK], options.temperature + state[TAU]
        _store_losses(out, rows, logits, labels[rows], peak, rest)
        _store_lists(out.lists, rows, logits > state[CUT, :, None], peak.isfinite())
    return out


def sample(layer: Layer, labels: Tensor, options: Options, seed: Tensor | None) -> Retrieved:
    out, kept = _begin(layer, labels, options, draws=seed is not None)
    labels = _padded_with_minus_one(labels, options)
    generator = None if seed is None else torch.Generator().manual_seed(int(seed))
    for rows, logits in _chunks(layer, kept, options.softcap):
        peak = logits.amax(1)
        peak += peak - peak  # NaN unless the row is finite.
        weights = (logits - peak[:, None]).exp_()
        total = weights.sum(1)
        _store_losses(out, rows, logits, labels[rows], peak, total.log())
        if generator:
            offsets = torch.rand((len(rows), 1), generator=generator, device="cpu").to(rows.device)
            shares = weights.div_(total[:, None]).nan_to_num_(0.0)
            _store_lists(out.lists, rows, _thinned(shares, options.samples, offsets), peak == peak)
    return out


def _thinned(shares: Tensor, samples: int, offsets: Tensor) -> Tensor:
    """Keep the shares of 1 / samples or more, and draw the rest at even steps along their sum."""
    if samples >= shares.shape[1]:
        return shares
    light = (shares < 1 / samples) & (shares.count_nonzero(1) > samples)[:, None]
    running = (shares * light).cumsum(1, dtype=None if shares.is_mps else torch.float64)
    mass = running[:, -1:]
    draws = (mass * samples).ceil().clamp_max(samples)
    step, order = mass / draws.clamp_min(1), torch.arange(samples, device=shares.device)
    points = torch.minimum((order + offsets.to(step.dtype)) * step, mass.nextafter(0 * mass))
    drawn = torch.searchsorted(running, points, right=True).clamp_max_(shares.shape[1] - 1)
    gains = torch.where(order < draws, step, 0).to(shares.dtype)
    return shares.masked_fill_(light, 0).scatter_add_(1, drawn, gains)


def top(layer: Layer, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices = excluded.new_empty((len(excluded), k))
    values = torch.empty_like(indices, dtype=layer.dtype)
    for rows, logits in _chunks(layer, torch.arange(len(excluded), device=excluded.device), 0.0):
        values[rows], indices[rows] = top_of(logits, excluded[rows], k)
    return values, indices
