"""The forward pass, in two steps.

`summarise` streams the logits once, over as many programs as there are tiles, and keeps each
group's maximum. The threshold of those maxima is a lower bound of the row's, so `solve` reads
again only the few *hot* groups whose maximum lies above it. csrc/search.h explains the iteration.
Where rows are few and long, `sweep` first takes some of its steps with many programs to a row.
"""

import triton
import triton.language as tl

from .tiles import (
    COUNT,
    CUT,
    INF,
    PEAK,
    SHARE,
    TAU,
    UNSPECIALISED,
    aligned_start,
    classes_of,
    from_bits,
    label_share,
    places_of,
    read_label,
    row_start,
    spread_shares,
    within,
)

# What each part of a row reports after a sweep.
_TOP, _TAU, _COUNT, _TOTAL, _SQUARES, _LEAST, _CUT, REPORTED = map(tl.constexpr, range(8))

# fmt: off

@triton.jit
def _summarise_tile(
    start, shift, z_class, y_row, y_class, weight, smoothing, maxima, sums, row, tile, wanted, classes, groups,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
):
    group = tile * TILE + tl.arange(0, TILE)
    place, inside, interior = places_of(tile, shift, classes, GROUP, TILE)
    source = start + tile * (TILE * GROUP) * z_class + place.to(tl.int64) * z_class
    if interior:
        z = tl.load(source, wanted, -INF).to(COMPUTE)
    else:
        z = tl.load(source, inside & wanted, -INF).to(COMPUTE)
    top = tl.max(tl.where(z != z, INF, z), 1)  # A maximum would skip NaN.
    tl.store(maxima + row * groups + group, top, group < groups)
    if sums is not None:
        shares = spread_shares(y_row, y_class, weight, smoothing, classes_of(group, GROUP) - shift, classes, COMPUTE)
        finite_top = tl.where(tl.abs(top) < INF, top, 0.0)
        gaps = shares * tl.where(shares != 0, finite_top[:, None] - z, 0.0)
        squares = tl.where(shares < 0, INF, shares * shares)  # INF marks a negative share.
        at = sums + 3 * row * groups + group
        tl.store(at, tl.sum(shares, 1), group < groups)
        tl.store(at + groups, tl.sum(gaps, 1), group < groups)
        tl.store(at + 2 * groups, tl.sum(squares, 1), group < groups)


@triton.jit(do_not_specialize=UNSPECIALISED)
def summarise(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    maxima, inner, classes, groups, ignore_index, smoothing_bits, mass_bits, sums,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SHIFTED: tl.constexpr,
):
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(groups, TILE)
    row = program // tiles
    _, ignored = read_label(labels, row, classes, ignore_index)
    if proportions is not None:
        proportions = row_start(proportions, row, inner, y_outer, y_inner)
    start, shift = aligned_start(logits, row, inner, z_outer, z_inner, SHIFTED)
    _summarise_tile(
        start, shift, z_class, proportions, y_class, weight,
        from_bits(smoothing_bits), maxima, sums, row, program % tiles, ~ignored, classes, groups,
        COMPUTE, GROUP, TILE,
    )


@triton.jit
def _bound_from_maxima(maxima, groups, mass, SPAN: tl.constexpr):
    """The row's peak, and a lower bound of its threshold relative to that."""
    tops = tl.full((SPAN,), -INF, maxima.dtype.element_ty)
    for first in range(0, groups, SPAN):
        group = first + tl.arange(0, SPAN)
        tops = tl.maximum(tops, tl.load(maxima + group, group < groups, -INF))
    peak = tl.max(tops, 0).to(tl.float64)
    x = tops.to(tl.float64) - tl.where(tl.abs(peak) < INF, peak, 0.0)
    bound = -mass
    for _ in range(4):
        count = tl.sum((x > bound).to(tl.int32), 0)
        bound = tl.maximum(bound, (tl.sum(tl.where(x > bound, x, 0.0), 0) - mass) / tl.maximum(count, 1))
    return peak, bound


@triton.jit
def _after_sweep(reports, mass, PARTS: tl.constexpr):
    """One step of Newton's method, from the reports of a row's parts."""
    at = reports + tl.arange(0, PARTS) * REPORTED
    top, count, total = tl.load(reports + _TOP), tl.sum(tl.load(at + _COUNT), 0), tl.sum(tl.load(at + _TOTAL), 0)
    tau = tl.maximum(tl.load(reports + _TAU), (total - mass) / count)
    squares = tl.sum(tl.load(at + _SQUARES), 0) + tau * (count * tau - 2 * total)
    unsettled = (tl.min(tl.load(at + _LEAST), 0) <= tau) & (tl.abs(top) < INF)
    return top, tau, count, squares, tl.max(tl.load(at + _CUT), 0), unsettled


@triton.jit(do_not_specialize=[*UNSPECIALISED, "step"])
def sweep(
    logits, z_outer, z_class, z_inner, maxima, inner, classes, groups, mass_bits, step, earlier, reports,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SHIFTED: tl.constexpr,
    SPAN: tl.constexpr, PARTS: tl.constexpr,
):
    program, mass = tl.program_id(0).to(tl.int64), from_bits(mass_bits)
    row, report = program // PARTS, reports + program * REPORTED
    if step == 0:
        top, tau = _bound_from_maxima(maxima + row * groups, groups, mass, SPAN)
        wanted = step == 0
    else:
        top, tau, _count, _squares, _cut, wanted = _after_sweep(earlier + row * PARTS * REPORTED, mass, PARTS)
    if wanted:
        start, shift = aligned_start(logits, row, inner, z_outer, z_inner, SHIFTED)
        zero = tl.zeros((), tl.float64)
        count, total, squares, least, cut = zero, zero, zero, zero + INF, zero - INF
        for first in range(program % PARTS * TILE, groups, PARTS * TILE):
            group = first + tl.arange(0, TILE)
            tops = tl.load(maxima + row * groups + group, group < groups, -INF).to(tl.float64)
            hot, place = tops - top > tau, classes_of(group, GROUP)
            cut = tl.maximum(cut, tl.max(tl.where(hot, -INF, tops), 0))
            if tl.max(hot.to(tl.int32), 0) > 0:
                z = tl.load(start + place * z_class, hot[:, None] & within(place - shift, classes), -INF).to(COMPUTE)
                x = z.to(tl.float64) - top
                kept = tl.where(x > tau, x, 0.0)
                count += tl.sum((x > tau).to(tl.int32)).to(tl.float64)
                total, squares = total + tl.sum(kept), squares + tl.sum(kept * kept)
                least = tl.minimum(least, tl.min(tl.where(x > tau, x, INF)))
                cut = tl.maximum(cut, tl.max(tl.where(x > tau, -INF, z)).to(tl.float64))
        tl.store(report + _TOP, top)
        tl.store(report + _TAU, tau)
        tl.store(report + _COUNT, count)
        tl.store(report + _TOTAL, total)
        tl.store(report + _SQUARES, squares)
        tl.store(report + _LEAST, least)
        tl.store(report + _CUT, cut)
    else:
        field = tl.arange(0, 8)
        tl.store(report + field, tl.load(earlier + program * REPORTED + field, field < REPORTED), field < REPORTED)


@triton.jit
def _read_hot(
    z_row, shift, z_class, hot, hot_count, first, classes,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
):
    slot = first + tl.arange(0, TILE)
    k = classes_of(tl.load(hot + slot, slot < hot_count, 0), GROUP) - shift
    present = (slot < hot_count)[:, None] & within(k, classes)
    return k, present, tl.load(z_row + k * z_class, present, -INF).to(COMPUTE)


@triton.jit
def store_results(
    z_row, z_class, labels, proportions, weight, smoothing, mass, tolerance, state, losses, valid, rows,
    row, label, ignored, top, tau, cut, count, squares, share, gap, own_squares,
    COMPUTE: tl.constexpr, UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr,
):
    """The loss and the state of a row, or of several."""
    peak = tl.where(tl.abs(top) < INF, top, 0.0)
    in_range = ignored | ~ignored
    if labels is not None:
        own = label_share(label, weight, smoothing)
        z_label = tl.load(z_row + tl.maximum(label, 0) * z_class).to(COMPUTE).to(tl.float64)
        share, gap = share + own, gap + own * tl.where(own != 0, peak - z_label, 0.0)
        own_squares, in_range = tl.zeros_like(share) + 1, ignored | (label >= 0)
    elif proportions is not None and not UNIFORM:
        in_range = (tl.abs(share - 1) <= tolerance) & (own_squares < INF)
    if UNIFORM:
        loss = share * (mass + tau) + gap
    elif TARGET_AWARE:
        loss = tl.maximum(squares / (mass * mass) + share * tau + gap, 0.0)
    else:
        loss = tl.maximum((mass * own_squares + squares / mass) / 2 + share * tau + gap, 0.0)

    spoil = top - top  # NaN unless the row is finite.
    tl.store(losses + row, tl.where(ignored, 0.0, loss + spoil))
    tl.store(valid + row, in_range)
    field = tl.cast(rows, tl.int64)
    tl.store(state + PEAK * field + row, peak + spoil)
    tl.store(state + TAU * field + row, tau + spoil)
    tl.store(state + CUT * field + row, cut + spoil)
    tl.store(state + COUNT * field + row, count + spoil)
    tl.store(state + SHARE * field + row, share)


@triton.jit(do_not_specialize=UNSPECIALISED)
def solve(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    maxima, inner, classes, groups, ignore_index, smoothing_bits, mass_bits, sums,
    hot, state, losses, valid, rows, tolerance, reports,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SHIFTED: tl.constexpr, PARTS: tl.constexpr,
    UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr,
    SPAN: tl.constexpr, HOT_TILE: tl.constexpr, ONE_TILE: tl.constexpr,
):
    row, smoothing, mass = tl.program_id(0).to(tl.int64), from_bits(smoothing_bits), from_bits(mass_bits)
    label, ignored = read_label(labels, row, classes, ignore_index)
    start, shift = aligned_start(logits, row, inner, z_outer, z_inner, SHIFTED)
    z_row = start + shift
    if proportions is not None:
        proportions = row_start(proportions, row, inner, y_outer, y_inner)
    if ONE_TILE:  # A launch of its own would cost more than the work.
        _summarise_tile(
            start, shift, z_class, proportions, y_class, weight, smoothing, maxima, sums, row, row * 0, ~ignored,
            classes, groups, COMPUTE, GROUP, TILE,
        )
        tl.debug_barrier()
    maxima, hot = maxima + row * groups, hot + row * groups
    zero = tl.zeros((), tl.float64)
    if reports is not None:
        top, tau, count, squares, cut, unsettled = _after_sweep(reports + row * PARTS * REPORTED, mass, PARTS)
    else:
        top, tau = _bound_from_maxima(maxima, groups, mass, SPAN)
        count, squares, cut, unsettled = zero, zero, zero - INF, tl.abs(top) < INF
    finite = tl.abs(top) < INF
    peak = tl.where(finite, top, 0.0)

    # List the hot groups, and add up the groups' sums.
    share, gap, own_squares = zero, zero, zero
    hot_count, listed = tl.zeros((), tl.int32), groups
    if sums is None:
        listed = tl.where(unsettled, groups, 0)
    for first in range(0, listed, SPAN):
        group = first + tl.arange(0, SPAN)
        tops = tl.load(maxima + group, group < groups, -INF).to(tl.float64)
        reach = tops - peak
        if sums is not None:
            at = sums + 3 * row * groups + group
            shares = tl.load(at, group < groups, 0.0).to(tl.float64)
            gaps = tl.load(at + groups, group < groups, 0.0) - shares * tl.where(tops > -INF, reach, 0.0)
            share, gap = share + tl.sum(shares, 0), gap + tl.sum(gaps, 0)
            own_squares += tl.sum(tl.load(at + 2 * groups, group < groups, 0.0).to(tl.float64), 0)
            if TARGET_AWARE:
                reach += shares
        elif TARGET_AWARE:
            reach += (group == (label + shift) // GROUP).to(tl.float64)
        is_hot = reach > tl.where(finite, tau, INF)
        tl.store(hot + hot_count + tl.cumsum(is_hot.to(tl.int32), 0) - 1, group, is_hot)
        hot_count += tl.sum(is_hot.to(tl.int32), 0)
        cut = tl.maximum(cut, tl.max(tl.where(is_hot, -INF, tops), 0))
    tl.debug_barrier()

    # Newton's method. The cut ends as the largest logit outside the support.
    before = zero + INF
    while unsettled:
        count, total, squares, least = zero, zero, zero, zero + INF
        for first in range(0, hot_count, HOT_TILE):
            k, present, z = _read_hot(z_row, shift, z_class, hot, hot_count, first, classes, COMPUTE, GROUP, HOT_TILE)
            x = z.to(tl.float64) - peak
            if TARGET_AWARE:
                if proportions is not None:
                    x += tl.load(proportions + k * y_class, present, 0.0).to(COMPUTE).to(tl.float64)
                else:
                    x += (k == label).to(tl.float64)
            inside = x > tau
            kept = tl.where(inside, x, 0.0)
            count += tl.sum(inside.to(tl.int32)).to(tl.float64)
            total += tl.sum(kept)
            least = tl.minimum(least, tl.min(tl.where(inside, x, INF)))
            cut = tl.maximum(cut, tl.max(tl.where(inside, -INF, z)).to(tl.float64))
            if not UNIFORM:
                squares += tl.sum(kept * kept)
        tau = tl.maximum(tau, (total - mass) / count)
        squares += tau * (count * tau - 2 * total)
        unsettled, before = (least <= tau) & (count < before), count

    store_results(
        z_row, z_class, labels, proportions, weight, smoothing, mass, tolerance, state, losses, valid, rows,
        row, label, ignored, top, tau, cut, count, squares, share, gap, own_squares,
        COMPUTE, UNIFORM, TARGET_AWARE,
    )
