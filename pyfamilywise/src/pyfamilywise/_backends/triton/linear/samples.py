"""A sample of the softmax, by thinning twice: first the groups, then the classes of those left.

Each thinning keeps the sum, and each weight's mean. A class of 1 / samples or more lies in a group
of as much, so it keeps its own value.
"""

import triton
import triton.language as tl

from ..tiles import INF
from .products import GROUP
from .rows import (
    UNSPECIALISED,
    append,
    has_label,
    holds_label,
    own_rows,
    peak_of,
    plan_thinning,
    store_losses,
    thinned,
)

# fmt: off

@triton.jit
def _offset(seed, row, STAGE: tl.constexpr):
    return tl.rand(tl.load(seed), (2 * row + STAGE).to(tl.int32)).to(tl.float64)


@triton.jit(do_not_specialize=UNSPECIALISED)
def choose_samples(
    maxima, sums, rows, first_row, classes, groups, labels, listed, ignore_index, seed, samples,
    hot, gains, counts, width, normaliser, sizes, ROWS: tl.constexpr, SPAN: tl.constexpr,
):
    """`gains` gets each hot group's weight after thinning, which may be 0 for a label's."""
    row, present = own_rows(rows, ROWS)
    kept = has_label(labels, row, present, listed, classes, ignore_index)
    peak = peak_of(maxima + row * groups, tl.where(kept, groups, 0), SPAN)
    start, length = sums + row * groups, tl.where(peak == peak, groups, 0)
    total = tl.zeros(length.shape, tl.float64)
    for first in range(0, groups, SPAN):
        group = first + tl.arange(0, SPAN)[None, :]
        top = tl.load(maxima + row * groups + group, group < length, -INF)
        w = tl.load(start + group, group < length, 0.0) * tl.exp(top - peak)
        tl.debug_barrier()  # Several threads may hold one number.
        tl.store(start + group, w, group < length)
        total += tl.sum(w.to(tl.float64), 1, keep_dims=True)
    tl.debug_barrier()
    tl.store(normaliser + 2 * row, tl.where(kept, peak, 0.0), present)
    tl.store(normaliser + 2 * row + 1, tl.where(kept, tl.log(total), 0.0), present)
    tl.store(sizes + row, tl.where(kept & (peak != peak), -1, 0), present)

    count, before = tl.zeros_like(length), tl.zeros(length.shape, tl.int64)
    if seed is not None:
        cut, mass, draws = plan_thinning(start, length, total, samples, SPAN)
        offset = _offset(seed, first_row + row, 0)
    for first in range(0, groups, SPAN):
        group = first + tl.arange(0, SPAN)[None, :]
        chosen = holds_label(group, labels, row, peak == peak, listed, classes, ignore_index)
        if seed is not None:
            gain, before = thinned(tl.load(start + group, group < length, 0.0), cut, mass, draws, offset, before)
            chosen |= gain > 0
        slot, count = append(chosen, count)
        tl.store(hot + row * width + slot, group, chosen & (slot < width))
        if seed is not None:
            tl.store(gains + row * width + slot, gain, chosen & (slot < width))
    tl.store(counts + row, tl.minimum(count, width), present)


@triton.jit(do_not_specialize=UNSPECIALISED)
def list_samples(
    cells, hot, gains, counts, rows, first_row, classes, width, labels, listed, ignore_index,
    seed, samples, losses, normaliser, sizes, lists, shares, room, ROWS: tl.constexpr, SPAN: tl.constexpr,
):
    row, present = own_rows(rows, ROWS)
    count = tl.load(counts + row, present, 0)
    start, length, own_hot = cells + row * width * GROUP, count * GROUP, hot + row * width
    peak, rest = tl.load(normaliser + 2 * row, present, 0.0), tl.load(normaliser + 2 * row + 1, present, 0.0)
    store_losses(losses, start, own_hot, count, peak, rest, labels, row, present, listed, classes, ignore_index, SPAN)
    if seed is not None:
        # Share each group's gain among its classes, in place of their logits.
        total = tl.zeros(count.shape, tl.float64)
        for first in range(0, tl.max(length), SPAN):
            i = first + tl.arange(0, SPAN)[None, :]
            slot = first // GROUP + tl.arange(0, SPAN // GROUP)[None, :]
            gain = tl.load(gains + row * width + slot, slot < count, 0.0)[:, :, None]
            z = tl.reshape(tl.load(start + i, i < length, 0.0), (ROWS, SPAN // GROUP, GROUP))
            e = tl.exp(z - tl.max(z, 2, keep_dims=True))
            parts = tl.reshape(tl.where(gain > 0, gain * e / tl.sum(e, 2, keep_dims=True), 0.0), (ROWS, SPAN))
            tl.debug_barrier()  # Several threads may hold one number.
            tl.store(start + i, parts, i < length)
            total += tl.sum(parts.to(tl.float64), 1, keep_dims=True)
        tl.debug_barrier()

        cut, mass, draws = plan_thinning(start, length, total, samples, SPAN)
        offset = _offset(seed, first_row + row, 1)
        size, before = tl.zeros_like(count), tl.zeros(count.shape, tl.int64)
        for first in range(0, tl.max(length), SPAN):
            i = first + tl.arange(0, SPAN)[None, :]
            w, before = thinned(tl.load(start + i, i < length, 0.0), cut, mass, draws, offset, before)
            place, size = append(w > 0, size)
            chosen = (w > 0) & (place < room)
            tl.store(lists + row * room + place, tl.load(own_hot + i // GROUP, chosen, 0) * GROUP + i % GROUP, chosen)
            tl.store(shares + row * room + place, w / total, chosen)
        tl.store(sizes + row, tl.minimum(size, room), count > 0)
