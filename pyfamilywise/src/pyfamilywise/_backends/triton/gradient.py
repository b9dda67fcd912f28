"""The backward pass. It writes every tile, and reads only the groups that reach the support."""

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
    from_bits,
    label_share,
    places_of,
    read_label,
    row_start,
    spread_shares,
    within,
)

# fmt: off

@triton.jit
def shares_at(k, label, y_row, y_class, weight, smoothing, classes, COMPUTE: tl.constexpr, SPREAD: tl.constexpr):
    shares = tl.where(k == label, label_share(label, weight, smoothing).to(COMPUTE), 0.0)
    if SPREAD:
        shares += spread_shares(y_row, y_class, weight, smoothing, k, classes, COMPUTE)
    return shares


@triton.jit
def gradient_at(
    z, shares, row, ignored, state, rows, upstream, upstream_step, divisor, mass_bits,
    COMPUTE: tl.constexpr, UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr,
):
    field = tl.cast(rows, tl.int64)
    peak, tau = tl.load(state + PEAK * field + row), tl.load(state + TAU * field + row)
    cut = tl.load(state + CUT * field + row)
    per_mass = (1 / from_bits(mass_bits)).to(COMPUTE)
    if UNIFORM:
        level = tl.load(state + SHARE * field + row).to(tl.float64) / tl.load(state + COUNT * field + row)
        prediction = tl.where(z > cut, level.to(COMPUTE), 0.0)
    elif TARGET_AWARE:
        prediction = tl.maximum(z - peak + shares - tau, 0.0) * per_mass
    else:
        prediction = tl.where(z > cut, tl.maximum(z - peak - tau, 0.0) * per_mass, 0.0)

    scale = tl.load(upstream + row * upstream_step) + (peak - peak)  # NaN unless the row is finite.
    if divisor is not None:
        scale /= tl.load(divisor).to(COMPUTE)
    return tl.where(ignored, 0.0, scale * (prediction - shares))


@triton.jit(do_not_specialize=UNSPECIALISED)
def gradient(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    maxima, inner, classes, groups, ignore_index, smoothing_bits, mass_bits,
    state, rows, upstream, upstream_step, divisor, out, out_outer, out_class, out_inner,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SHIFTED: tl.constexpr, ODD: tl.constexpr,
    UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr, SPREAD: tl.constexpr, STEP: tl.constexpr,
):
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(groups, TILE)
    row, tile, field = program // tiles, program % tiles, tl.cast(rows, tl.int64)
    start, shift = aligned_start(logits, row, inner, z_outer, z_inner, SHIFTED)
    out, _ = aligned_start(out, row, inner, out_outer, out_inner, SHIFTED)
    label, ignored = read_label(labels, row, classes, ignore_index)
    if proportions is not None:
        proportions = row_start(proportions, row, inner, y_outer, y_inner)

    # One bit for each group that has the label, or may reach the support.
    group = tile * TILE + tl.arange(0, TILE)
    at, has_label = maxima + row * groups + group, group == (label + shift) // GROUP
    tops = tl.load(at, group < groups, -INF)
    if ODD:  # The forward pass may have had another shift, as under vmap.
        tops = tl.maximum(tops, tl.load(at - 1, within(group - 1, groups), -INF))
        tops = tl.maximum(tops, tl.load(at + 1, group + 1 < groups, -INF))
    if TARGET_AWARE:  # A share lifts its logit, by less than 2.
        reach = tops.to(COMPUTE) - tl.load(state + PEAK * field + row) + (2.0 if SPREAD else 0.0)
        hot = reach > tl.load(state + TAU * field + row)
    else:
        hot = tops.to(COMPUTE) > tl.load(state + CUT * field + row)
    bits = tl.sum((hot | has_label).to(tl.int64) << tl.arange(0, TILE), 0)
    elsewhere = gradient_at(
        tl.full((), -INF, COMPUTE), 0.0, row, ignored, state, rows, upstream, upstream_step, divisor, mass_bits,
        COMPUTE, UNIFORM, TARGET_AWARE,
    )

    for done in range(0, tl.minimum(TILE, groups - tile * TILE).to(tl.int32), STEP):
        step = (tile * TILE + done) // STEP
        place, inside, interior = places_of(step, shift, classes, GROUP, STEP)
        first, own_bits = step * (STEP * GROUP), (bits >> done).to(tl.int32) & (2**STEP - 1)
        result = tl.zeros(place.shape, COMPUTE) + elsewhere
        if (own_bits != 0) | SPREAD:
            wanted = ((own_bits >> tl.arange(0, STEP)) & 1 != 0)[:, None]
            source = start + first * z_class + place.to(tl.int64) * z_class
            if interior:
                z = tl.load(source, wanted, -INF).to(COMPUTE)
            else:
                z = tl.load(source, wanted & inside, -INF).to(COMPUTE)
            k = first - shift + place
            shares = shares_at(
                k, label, proportions, y_class, weight, from_bits(smoothing_bits), classes, COMPUTE, SPREAD,
            )
            result = gradient_at(
                z, shares, row, ignored, state, rows, upstream, upstream_step, divisor, mass_bits, COMPUTE, UNIFORM,
                TARGET_AWARE,
            )
        sink = out + first * out_class + place.to(tl.int64) * out_class
        if interior:
            tl.store(sink, result)
        else:
            tl.store(sink, result, inside)
