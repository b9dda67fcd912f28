"""Each shard's part of a row's list: the backend retrieves too much, and sums say what stays.

Labels and options are the shard's own, as `Part.labels` gives them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._linear.logits import capped, logits_of, slices
from .._linear.records import Layer, Lists, Options, Retrieved, empty_retrieved
from . import normalisers
from .layer import Part

_TILE = 2**22  # The most numbers in a temporary.
_BLOCKS = 16  # Rows with long supports are held in at most this many blocks, one at a time.


class Found(NamedTuple):
    """The normaliser is the whole row's. `share` (N) is how much of the row's list is here."""

    retrieved: Retrieved
    share: Tensor


def _alone(part: Part, labels: Tensor, options: Options, seed: Tensor | None) -> Retrieved:
    """What the shard retrieves alone. Where it has only masked classes, its peak is -inf."""
    layer = part.layer
    if not part.shard.size:
        out = empty_retrieved(layer, labels, options, draws=seed is not None)
        masked = torch.arange(len(labels), device=labels.device)
    else:
        if options.sampled:
            out = part.backend.sample(layer, labels, options, seed)
        else:
            out = part.backend.support(layer, labels, options)
        # A backend reports a row of -inf as it does one with NaN.
        masked = out.normaliser.sum(1).isnan().nonzero()[:, 0]
        if len(masked):
            top = part.backend.top(layer._replace(input=layer.input[masked]), labels[masked, :0], 1)
            masked = masked[top[0][:, 0] == -torch.inf]
    out.losses[masked], out.lists.sizes[masked] = torch.inf, 0
    out.normaliser[masked] = out.normaliser.new_tensor([-torch.inf, 0])
    return out


def _listed(sizes: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=sizes.device) < sizes[:, None]


def _to_front(table: Tensor, keep: Tensor) -> Tensor:
    return torch.zeros_like(table).masked_scatter_(_listed(keep.sum(1), keep.shape[1]), table[keep])


def _finished(out: Retrieved, labels: Tensor) -> Retrieved:
    """A row that is not finite in one shard is not finite in any, unless it is ignored."""
    out.lists.sizes.masked_fill_(out.normaliser[:, 0].isnan(), -1)
    out.lists.sizes.masked_fill_((labels < 0).all(1), 0)
    return out


def sample(part: Part, labels: Tensor, options: Options, seed: Tensor | None) -> Found:
    shard = part.shard
    if seed is not None:  # Ranks are often seeded alike, and each thinning needs its own offset.
        seed = seed + 2 * shard.group.rank()
    losses, normaliser, lists = _alone(part, labels, options, seed)
    peak, rest, log_share = normalisers.softmax_shares(shard, *normaliser.unbind(1))
    share = log_share.exp()
    if seed is not None:
        too_long = shard.sum(lists.sizes.clamp_min(0).long()) > options.samples
        generator = torch.Generator(labels.device).manual_seed(int(seed) + 1)
        offsets = torch.rand(
            (len(labels), 1), generator=generator, dtype=torch.float32, device=labels.device
        )
        lists = _thinned(lists, share.double() * options.samples, too_long, offsets)
    out = Retrieved(losses - log_share[:, None], torch.stack([peak, rest], 1), lists)
    return Found(_finished(out, labels), share)


def _thinned(lists: Lists, samples: Tensor, too_long: Tensor, offsets: Tensor) -> Lists:
    """Thin each list that is `too_long` again, to its own number of `samples` (N)."""
    assert lists.shares is not None
    samples = samples.nan_to_num(0.0)[:, None]
    shares = lists.shares.where(_listed(lists.sizes, lists.shares.shape[1]), 0).double()
    light = (shares * samples < 1) & too_long[:, None]
    running = (shares * light).cumsum(1)
    mass = running[:, -1:]
    draws = (mass * samples).ceil()
    reached = (running / mass * draws + offsets).floor()
    drawn = reached.diff(dim=1, prepend=torch.zeros_like(mass)) * (mass / draws)
    shares = torch.where(light, drawn.nan_to_num(0.0), shares).to(lists.shares.dtype)
    keep = shares > 0
    return Lists(keep.sum(1).int(), _to_front(lists.classes, keep), _to_front(shares, keep))


def support(part: Part, labels: Tensor, options: Options) -> Found:
    shard, layer = part
    out = _alone(part, labels, options, None)
    sizes, width = out.lists.sizes, out.lists.classes.shape[1]
    share = out.normaliser.new_zeros(len(labels))

    def settle(rows: Tensor, logits: Tensor, candidates: Tensor, of_labels: Tensor) -> Tensor:
        """Store those rows' results, and say which of their `logits` lie in the support."""
        peak, rest, count, least = normalisers.support(shard, candidates, options.temperature)
        inside = logits >= least[:, None]
        out.losses[rows] = (peak[:, None] - of_labels + rest[:, None]).clamp_min(0)
        out.normaliser[rows] = torch.stack([peak, rest], 1)
        sizes[rows] = inside.sum(1).int()
        share[rows] = sizes[rows] / count
        return inside

    # Every rank scores a row in the same way, so that equal logits stay equal.
    broken, long = shard.sum(torch.stack([sizes < 0, sizes > width]).int()) > 0
    out.losses[broken] = out.normaliser[broken] = torch.nan
    wanted = (labels >= 0).any(1) & ~broken
    if len(rows := (wanted & ~long).nonzero()[:, 0]):
        longest = int(sizes[rows].max())
        classes = out.lists.classes[rows, :longest]
        logits = _scores(layer, rows, classes, _listed(sizes[rows], longest), options.softcap)
        present = (labels[rows] >= 0) & bool(shard.size)
        of_labels = _scores(layer, rows, labels[rows], present, options.softcap)
        inside = settle(rows, logits, logits, of_labels)
        out.lists.classes[rows, :longest] = _to_front(classes, inside)

    long_rows = (wanted & long).nonzero()[:, 0]
    for block in slices(len(long_rows), max(32, -(-len(labels) // _BLOCKS))):
        rows = long_rows[block]
        logits = capped(_all_scores(layer, rows), options.softcap)
        of_labels = logits.gather(1, labels[rows].clamp_min(0)) if shard.size else out.losses[rows]
        inside = settle(rows, logits, normalisers.shortlist(logits, options.temperature), of_labels)
        out.lists.classes[rows] = _as_lists(inside, width)
    return Found(_finished(out, labels), share)


def _scores(layer: Layer, rows: Tensor, classes: Tensor, wanted: Tensor, softcap: float) -> Tensor:
    """The logits of those rows' `classes` that are `wanted`, and -inf for the others."""
    logits = classes.new_full(classes.shape, -torch.inf, dtype=layer.dtype)
    entries = wanted.nonzero()
    for tile in slices(len(entries), max(1, _TILE // layer.weight.shape[1])):
        row, place = entries[tile].unbind(1)
        own = classes[row, place]
        products = layer.weight[own].to(layer.dtype).mul_(layer.input[rows[row]]).sum(1)
        logits[row, place] = products if layer.bias is None else products.add_(layer.bias[own])
    return capped(logits, softcap)


def _all_scores(layer: Layer, rows: Tensor) -> Tensor:
    (classes, features), input, bias = layer.weight.shape, layer.input[rows], layer.bias
    logits = input.new_empty((len(rows), classes), dtype=layer.dtype)
    for tile in slices(classes, max(1, _TILE // features)):
        logits[:, tile] = logits_of(Layer(input, layer.weight[tile], None))
    return logits if bias is None else logits.add_(bias)


def _as_lists(inside: Tensor, width: int) -> Tensor:
    """`Lists.classes` for the classes that are `inside`."""
    padded = functional.pad(inside, (0, 32 * width - inside.shape[1])).unflatten(1, (width, 32))
    bits = torch.arange(32, dtype=torch.int32, device=inside.device)
    words = (padded.int() << bits).sum(2, dtype=torch.int32)
    sizes = inside.sum(1)
    short = sizes <= width
    classes = (inside & short[:, None]).nonzero()[:, 1].int()
    return words.masked_scatter_(_listed(sizes * short, width), classes)
