"""What the retrievals do to a block of rows, each with `length` numbers from the pointer `start`.

Whatever a row has one of is a column, of shape (ROWS, 1).
"""

import triton
import triton.language as tl

from ..tiles import INF
from .products import GROUP

UNSPECIALISED = ["rows", "first_row", "listed", "ignore_index", "mass_bits", "samples", "width"]
_UNITS = tl.constexpr(2.0**60)

# fmt: off

@triton.jit
def own_rows(rows, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit
def label_at(labels, row, present, place, listed, classes, ignore_index):
    """-1 for padding, and for a label out of range, which the caller's assertion reports."""
    label = tl.load(labels + row * listed + place, present, -1)
    return tl.where((label != ignore_index) & (label >= 0) & (label < classes), label, -1)


@triton.jit
def has_label(labels, row, present, listed, classes, ignore_index):
    found = row < 0
    for place in range(listed):
        found |= label_at(labels, row, present, place, listed, classes, ignore_index) >= 0
    return found


@triton.jit
def holds_label(group, labels, row, present, listed, classes, ignore_index):
    found = (group < 0) & present
    for place in range(listed):
        label = label_at(labels, row, present, place, listed, classes, ignore_index)
        found |= (label >= 0) & (label // GROUP == group)
    return found


@triton.jit
def append(chosen, count):
    """The places of the chosen at the ends of lists of `count`, and the new counts."""
    ones = chosen.to(tl.int32)
    return count + tl.cumsum(ones, 1) - 1, count + tl.sum(ones, 1, keep_dims=True)


@triton.jit
def peak_of(start, length, SPAN: tl.constexpr):
    """The largest number, or NaN unless that is finite and none is NaN."""
    peak = tl.full(length.shape, -INF, tl.float32)
    for first in range(0, tl.max(length), SPAN):
        i = first + tl.arange(0, SPAN)[None, :]
        z = tl.load(start + i, i < length, -INF)
        peak = tl.maximum(peak, tl.max(tl.where(z != z, INF, z), 1, keep_dims=True))
    return peak + (peak - peak)


@triton.jit
def above(z, peak, tau):
    return z.to(tl.float64) - peak.to(tl.float64) > tau


@triton.jit
def threshold_of(start, length, peak, mass, SPAN: tl.constexpr):
    """The threshold relative to the peak, and how many exceed it. See csrc/search.h."""
    tau, size = tl.zeros(length.shape, tl.float64) - mass, length + 1
    longest = tl.max(length)
    unsettled = longest >= 0
    while unsettled:
        count, total = tl.zeros_like(size), tl.zeros_like(tau)
        for first in range(0, longest, SPAN):
            i = first + tl.arange(0, SPAN)[None, :]
            x = tl.load(start + i, i < length, -INF).to(tl.float64) - peak.to(tl.float64)
            count += tl.sum((x > tau).to(tl.int32), 1, keep_dims=True)
            total += tl.sum(tl.where(x > tau, x, 0.0), 1, keep_dims=True)
        tau = tl.where(count < size, tl.maximum(tau, (total - mass) / tl.maximum(count, 1)), tau)
        unsettled, size = tl.max(size - count) > 0, count
    return tau, size


@triton.jit
def plan_thinning(start, length, total, samples, SPAN: tl.constexpr):
    """Weights below `cut` are light. They add up to `mass`, and give way to `draws` draws."""
    cut, mass, count = total / samples, tl.zeros_like(total), tl.zeros_like(length)
    for first in range(0, tl.max(length), SPAN):
        i = first + tl.arange(0, SPAN)[None, :]
        w = tl.load(start + i, i < length, 0.0).to(tl.float64)
        mass += tl.sum(tl.where(w < cut, w, 0.0), 1, keep_dims=True)
        count += tl.sum((w > 0).to(tl.int32), 1, keep_dims=True)
    draws = tl.minimum(tl.ceil(mass / cut), samples)
    return tl.where((count > samples) & (mass > 0), cut, 0.0), mass, draws


@triton.jit
def thinned(w, cut, mass, draws, offset, before):
    """The next weights after systematic sampling, and the light ones' running sum.

    That sum is an integer, so its order does not matter and no draw falls between two weights.
    """
    w = w.to(tl.float64)
    units = tl.where(w < cut, w * (_UNITS / mass), 0.0).to(tl.int64)
    after, density = before + tl.cumsum(units, 1), draws / _UNITS
    reached = tl.minimum(tl.floor(after.to(tl.float64) * density + offset), draws)
    passed = tl.minimum(tl.floor((after - units).to(tl.float64) * density + offset), draws)
    w = tl.where(w < cut, (reached - passed) * (mass / draws), w)
    return w.to(tl.float32), before + tl.sum(units, 1, keep_dims=True)


@triton.jit
def store_losses(
    losses, cells, hot, count, peak, rest, labels, row, present, listed, classes, ignore_index,
    SPAN: tl.constexpr,
):
    """`cells` and `hot` are those of these rows. A finite row has a cell for each label."""
    for place in range(listed):
        label = label_at(labels, row, present, place, listed, classes, ignore_index)
        slot = tl.zeros_like(count)
        for first in range(0, tl.max(count), SPAN):
            i = first + tl.arange(0, SPAN)[None, :]
            earlier = (i < count) & (tl.load(hot + i, i < count, 0) < label // GROUP)
            slot += tl.sum(earlier.to(tl.int32), 1, keep_dims=True)
        loss = peak - tl.load(cells + slot * GROUP + label % GROUP, (label >= 0) & (count > 0), 0.0) + rest
        tl.store(losses + row * listed + place, tl.where((label < 0) | (loss < 0), 0.0, loss), present)
