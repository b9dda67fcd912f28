"""The support. The threshold of a row's maxima is a lower bound, so only groups above it matter."""

import triton
import triton.language as tl

from ..tiles import INF, from_bits
from .products import GROUP
from .rows import (
    UNSPECIALISED,
    above,
    append,
    has_label,
    holds_label,
    own_rows,
    peak_of,
    store_losses,
    threshold_of,
)

# fmt: off

@triton.jit(do_not_specialize=UNSPECIALISED)
def choose_supports(
    maxima, rows, classes, groups, labels, listed, ignore_index, mass_bits, hot, counts,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):
    row, present = own_rows(rows, ROWS)
    length = tl.where(has_label(labels, row, present, listed, classes, ignore_index), groups, 0)
    start = maxima + row * groups
    peak = peak_of(start, length, SPAN)
    bound, _ = threshold_of(start, length, peak, from_bits(mass_bits), SPAN)
    count = tl.zeros_like(length)
    for first in range(0, groups, SPAN):
        group = first + tl.arange(0, SPAN)[None, :]
        chosen = above(tl.load(start + group, group < length, -INF), peak, bound)
        chosen |= holds_label(group, labels, row, peak == peak, listed, classes, ignore_index)
        slot, count = append(chosen, count)
        tl.store(hot + row * groups + slot, group, chosen)
    tl.store(counts + row, count, present)


@triton.jit(do_not_specialize=UNSPECIALISED)
def list_supports(
    cells, hot, counts, rows, classes, groups, width, labels, listed, ignore_index, mass_bits,
    losses, normaliser, sizes, lists, ROWS: tl.constexpr, SPAN: tl.constexpr,
):
    row, present = own_rows(rows, ROWS)
    count, mass = tl.load(counts + row, present, 0), from_bits(mass_bits)
    start, length = cells + row * width * GROUP, count * GROUP
    own_hot, own_list = hot + row * groups, lists + row * groups
    peak = peak_of(start, length, SPAN)
    tau, size = threshold_of(start, length, peak, mass, SPAN)
    rest = (mass + tau).to(tl.float32)
    store_losses(losses, start, own_hot, count, peak, rest, labels, row, present, listed, classes, ignore_index, SPAN)
    kept = has_label(labels, row, present, listed, classes, ignore_index)
    tl.store(normaliser + 2 * row, tl.where(kept, peak, 0.0), present)
    tl.store(normaliser + 2 * row + 1, tl.where(kept, rest, 0.0), present)
    tl.store(sizes + row, tl.where(kept & (peak != peak), -1, size), present)

    as_bits, done = size > groups, tl.zeros_like(size)
    for first in range(0, groups, SPAN):
        group = first + tl.arange(0, SPAN)[None, :]
        tl.store(own_list + group, 0, as_bits & (group < groups))
    tl.debug_barrier()
    for first in range(0, tl.max(length), SPAN):
        i = first + tl.arange(0, SPAN)[None, :]
        inside = above(tl.load(start + i, i < length, -INF), peak, tau)
        place, done = append(inside & ~as_bits, done)
        k = tl.load(own_hot + i // GROUP, inside, 0) * GROUP + i % GROUP
        tl.store(own_list + place, k, inside & ~as_bits)
        words = tl.sum(tl.reshape(inside.to(tl.int32) << (i % GROUP), (ROWS, SPAN // GROUP, GROUP)), 2)
        slot = first // GROUP + tl.arange(0, SPAN // GROUP)[None, :]
        wanted = as_bits & (slot < count)
        tl.store(own_list + tl.load(own_hot + slot, wanted, 0), words, wanted)
