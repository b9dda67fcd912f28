"""Both passes for logits (N, K, inner), with a block of neighbouring *pixels* to a program.

A pixel is a row whose classes lie `inner` apart, so its neighbours make the loads contiguous.
"""

import triton
import triton.language as tl

from .gradient import gradient_at, shares_at
from .threshold import store_results
from .tiles import INF, UNSPECIALISED, from_bits, read_label, spread_shares

# fmt: off

@triton.jit
def _own_pixels(inner, PIXELS: tl.constexpr):
    """The last block is moved back to end with the image, so no pixel needs a mask.

    The pixels that two blocks share are written twice, alike.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(inner, PIXELS)
    outer = program // blocks
    pixel = tl.minimum(program % blocks * PIXELS, inner - PIXELS) + tl.arange(0, PIXELS)[None, :]
    return outer, pixel, outer * inner + pixel


@triton.jit
def _read(z_row, z_class, first, classes, COMPUTE: tl.constexpr, CHUNK: tl.constexpr):
    k = first + tl.arange(0, CHUNK).to(tl.int64)[:, None]
    return k, tl.load(z_row + k * z_class, k < classes, -INF).to(COMPUTE)


@triton.jit(do_not_specialize=UNSPECIALISED)
def solve_pixels(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    inner, classes, ignore_index, smoothing_bits, mass_bits, state, losses, valid, rows, tolerance,
    COMPUTE: tl.constexpr, UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr, SPREAD: tl.constexpr,
    PIXELS: tl.constexpr, CHUNK: tl.constexpr,
):
    outer, pixel, row = _own_pixels(inner, PIXELS)
    smoothing, mass = from_bits(smoothing_bits), from_bits(mass_bits)
    label, ignored = read_label(labels, row, classes, ignore_index)
    z_row = logits + outer * z_outer + pixel * z_inner
    if proportions is not None:
        proportions += outer * y_outer + pixel * y_inner

    zero = tl.zeros((1, PIXELS), tl.float64)
    top = zero - INF
    for first in range(0, classes, CHUNK):
        k, z = _read(z_row, z_class, first, classes, COMPUTE, CHUNK)
        top = tl.maximum(top, tl.max(tl.where(z != z, INF, z), 0, keep_dims=True).to(tl.float64))
    peak = top + (top - top)  # NaN unless the row is finite, and then nothing exceeds tau.

    share, gap, own_squares = zero, zero, zero
    if SPREAD:
        for first in range(0, classes, CHUNK):
            k, z = _read(z_row, z_class, first, classes, COMPUTE, CHUNK)
            shares = spread_shares(proportions, y_class, weight, smoothing, k + 0 * pixel, classes, COMPUTE)
            shares = shares.to(tl.float64)
            share += tl.sum(shares, 0, keep_dims=True)
            gap += tl.sum(shares * tl.where(shares != 0, peak - z.to(tl.float64), 0.0), 0, keep_dims=True)
            own_squares += tl.sum(tl.where(shares < 0, INF, shares * shares), 0, keep_dims=True)

    tau, cut, count, squares, unsettled = zero - mass, zero - INF, zero + INF, zero, outer >= 0
    while unsettled:
        before, count, total, squares = count, zero, zero, zero
        for first in range(0, classes, CHUNK):
            k, z = _read(z_row, z_class, first, classes, COMPUTE, CHUNK)
            x = z.to(tl.float64) - peak
            if TARGET_AWARE:
                x += shares_at(k, label, proportions, y_class, weight, smoothing, classes, COMPUTE, SPREAD)
            kept = tl.where(x > tau, x, 0.0)
            count += tl.sum((x > tau).to(tl.int32), 0, keep_dims=True).to(tl.float64)
            total += tl.sum(kept, 0, keep_dims=True)
            cut = tl.maximum(cut, tl.max(tl.where(x > tau, -INF, z), 0, keep_dims=True).to(tl.float64))
            if not UNIFORM:
                squares += tl.sum(kept * kept, 0, keep_dims=True)
        tau = tl.maximum(tau, (total - mass) / count)
        squares += tau * (count * tau - 2 * total)
        unsettled = tl.max((count < before).to(tl.int32)) > 0

    store_results(
        z_row, z_class, labels, proportions, weight, smoothing, mass, tolerance, state, losses, valid, rows,
        row, label, ignored, top, tau, cut, count, squares, share, gap, own_squares,
        COMPUTE, UNIFORM, TARGET_AWARE,
    )


@triton.jit(do_not_specialize=UNSPECIALISED)
def pixel_gradient(
    logits, z_outer, z_class, z_inner, labels, proportions, y_outer, y_class, y_inner, weight,
    inner, classes, ignore_index, smoothing_bits, mass_bits,
    state, rows, upstream, upstream_step, divisor, out, out_outer, out_class, out_inner,
    COMPUTE: tl.constexpr, UNIFORM: tl.constexpr, TARGET_AWARE: tl.constexpr, SPREAD: tl.constexpr,
    PIXELS: tl.constexpr, CHUNK: tl.constexpr,
):
    outer, pixel, row = _own_pixels(inner, PIXELS)
    label, ignored = read_label(labels, row, classes, ignore_index)
    if proportions is not None:
        proportions += outer * y_outer + pixel * y_inner
    for first in range(0, classes, CHUNK):
        k, z = _read(logits + outer * z_outer + pixel * z_inner, z_class, first, classes, COMPUTE, CHUNK)
        shares = shares_at(k, label, proportions, y_class, weight, from_bits(smoothing_bits), classes, COMPUTE, SPREAD)
        result = gradient_at(
            z, shares, row, ignored, state, rows, upstream, upstream_step, divisor, mass_bits, COMPUTE, UNIFORM,
            TARGET_AWARE,
        )
        tl.store(out + outer * out_outer + pixel * out_inner + k * out_class, result, k < classes)
