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
    classes_of,
    from_bits,
    label_share,
    read_label,
    row_start,
    spread_shares,
)

# fmt: off

@triton.jit(do_not_specialize=UNSPECIALISED)
def gradient(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    maxima, inner, classes, groups, ignore_index, smoothing_bits, mass_bits,
    state, rows, upstream, upstream_step, out, out_outer, out_class, out_inner,
    COMPUTE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr, SPREAD: tl.constexpr,
):
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(groups, TILE)
    row, smoothing = program // tiles, from_bits(smoothing_bits)
    group = program % tiles * TILE + tl.arange(0, TILE)
    k = classes_of(group, GROUP)
    label, ignored = read_label(labels, row, classes, ignore_index)
    field = tl.cast(rows, tl.int64)
    peak, tau = tl.load(state + PEAK * field + row), tl.load(state + TAU * field + row)
    cut = tl.load(state + CUT * field + row)

    shares = tl.where(k == label, label_share(label, weight, smoothing).to(COMPUTE), 0.0)
    if SPREAD:
        if proportions is not None:
            proportions = row_start(proportions, row, inner, y_outer, y_inner)
        shares += spread_shares(proportions, y_class, weight, smoothing, k, classes, COMPUTE)

    tops = tl.load(maxima + row * groups + group, group < groups, -INF).to(COMPUTE)
    if TARGET_AWARE:
        hot = tops - peak + tl.max(shares, 1) > tau
    else:
        hot = tops > cut
    z_row = row_start(logits, row, inner, z_outer, z_inner)
    z = tl.load(z_row + k * z_class, hot[:, None] & (k < classes), -INF).to(COMPUTE)
    per_mass = (1 / from_bits(mass_bits)).to(COMPUTE)
    if UNIFORM:
        level = tl.load(state + SHARE * field + row).to(tl.float64) / tl.load(state + COUNT * field + row)
        prediction = tl.where(z > cut, level.to(COMPUTE), 0.0)
    elif TARGET_AWARE:
        prediction = tl.maximum(z - peak + shares - tau, 0.0) * per_mass
    else:
        prediction = tl.where(z > cut, tl.maximum(z - peak - tau, 0.0) * per_mass, 0.0)

    scale = tl.load(upstream + row * upstream_step) + (peak - peak)  # NaN unless the row is finite.
    result = tl.where(ignored, 0.0, scale * (prediction - shares))
    tl.store(row_start(out, row, inner, out_outer, out_inner) + k * out_class, result, k < classes)
