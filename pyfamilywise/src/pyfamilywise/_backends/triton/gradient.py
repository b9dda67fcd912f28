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
    classes_of,
    from_bits,
    is_interior,
    label_share,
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
    z, shares, row, ignored, state, rows, upstream, upstream_step, mass_bits,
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
    return tl.where(ignored, 0.0, scale * (prediction - shares))


@triton.jit(do_not_specialize=UNSPECIALISED)
def gradient(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    maxima, inner, classes, groups, ignore_index, smoothing_bits, mass_bits,
    state, rows, upstream, upstream_step, out, out_outer, out_class, out_inner,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SHIFTED: tl.constexpr, ODD: tl.constexpr,
    UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr, SPREAD: tl.constexpr,
):
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(groups, TILE)
    row, tile, field = program // tiles, program % tiles, tl.cast(rows, tl.int64)
    start, shift = aligned_start(logits, row, inner, z_outer, z_inner, SHIFTED)
    out, _ = aligned_start(out, row, inner, out_outer, out_inner, SHIFTED)
    group = tile * TILE + tl.arange(0, TILE)
    place = classes_of(group, GROUP)
    label, ignored = read_label(labels, row, classes, ignore_index)
    if proportions is not None:
        proportions = row_start(proportions, row, inner, y_outer, y_inner)
    shares = shares_at(
        place - shift, label, proportions, y_class, weight, from_bits(smoothing_bits), classes, COMPUTE,
        SPREAD,
    )

    at = maxima + row * groups + group
    tops = tl.load(at, group < groups, -INF)
    if ODD:  # The forward pass may have had another shift, as under vmap.
        tops = tl.maximum(tops, tl.load(at - 1, within(group - 1, groups), -INF))
        tops = tl.maximum(tops, tl.load(at + 1, group + 1 < groups, -INF))
    if TARGET_AWARE:
        reach = tops.to(COMPUTE) - tl.load(state + PEAK * field + row) + tl.max(shares, 1)
        hot = reach > tl.load(state + TAU * field + row)
    else:
        hot = tops.to(COMPUTE) > tl.load(state + CUT * field + row)

    interior, inside = is_interior(tile, shift, classes, TILE * GROUP), within(place - shift, classes)
    if interior:
        z = tl.load(start + place * z_class, hot[:, None], -INF).to(COMPUTE)
    else:
        z = tl.load(start + place * z_class, hot[:, None] & inside, -INF).to(COMPUTE)
    result = gradient_at(
        z, shares, row, ignored, state, rows, upstream, upstream_step, mass_bits, COMPUTE, UNIFORM,
        TARGET_AWARE,
    )
    if interior:
        tl.store(out + place * out_class, result)
    else:
        tl.store(out + place * out_class, result, inside)
