"""The kernels that multiply the input by the weight.

A *group* is 32 neighbouring classes, and a *cell* is one row's logits on one group.
"""

import triton
import triton.language as tl

from ..tiles import INF

GROUP = tl.constexpr(32)
NAN = tl.constexpr(
    0x7FC00000
)  # Its bits: Triton takes a global that differs from itself as changed.

# fmt: off

@triton.jit
def nan():
    return tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def read(table, index, present, feature, FEATURES: tl.constexpr, DTYPE: tl.constexpr):
    """Some features of some rows of the input or the weight, rounded to the input's dtype."""
    at = table + index.to(tl.int64)[:, None] * FEATURES + feature[None, :]
    return tl.load(at, present[:, None] & (feature < FEATURES)[None, :], 0.0).to(DTYPE)


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    if PRECISION == "half":
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def logits_of(
    input, weight, bias, row, present, k, classes,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):
    """Those rows' logits on the classes k, before any cap. Past the last class they are -inf."""
    z = tl.zeros((row.shape[0], k.shape[0]), tl.float32)
    for first in range(0, FEATURES, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        h = read(input, row, present, feature, FEATURES, input.dtype.element_ty)
        w = read(weight, k, k < classes, feature, FEATURES, input.dtype.element_ty)
        z = dot(h, tl.trans(w), z, PRECISION)
    if bias is not None:
        z += tl.load(bias + k, k < classes, 0.0).to(tl.float32)[None, :]
    return tl.where((k < classes)[None, :], z, -INF)


@triton.jit
def capped(z, softcap):
    if softcap is not None:
        x = z / softcap
        s, e = x * x, tl.exp(-2 * tl.abs(x))
        # Near 0, `1 - e` would cancel.
        series = z + z * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
        closed = tl.where(x < 0, -softcap, softcap) * (1 - e) / (1 + e)
        z = tl.where(tl.abs(z) < INF, tl.where(s < 0.09, series, closed), z)
    return z


@triton.jit
def cap_slope(z, softcap):
    e = tl.exp(-2 * tl.abs(z / softcap))
    return tl.where(tl.abs(z) < INF, 4 * e / ((1 + e) * (1 + e)), 1.0)


@triton.jit(do_not_specialize=["rows"])
def scan_layer(
    input, weight, bias, softcap, rows, classes, groups, maxima, sums,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, WIDE: tl.constexpr,
):
    """The whole product. Of each cell it keeps the maximum, and the sum of `exp(z - maximum)`."""
    # Neighbouring programs share a tile of the weight, so it leaves the device's memory once.
    blocks = tl.cdiv(rows, TILE)
    row = tl.program_id(0) % blocks * TILE + tl.arange(0, TILE)
    tile = (tl.program_id(0) // blocks).to(tl.int64)
    k = tile * WIDE + tl.arange(0, WIDE)
    z = logits_of(input, weight, bias, row, row < rows, k, classes, FEATURES, DEPTH, PRECISION)
    z = tl.reshape(capped(z, softcap), (TILE, WIDE // GROUP, GROUP))

    group = tile * (WIDE // GROUP) + tl.arange(0, WIDE // GROUP)
    at = row.to(tl.int64)[:, None] * groups + group[None, :]
    inside = (row < rows)[:, None] & (group < groups)[None, :]
    top = tl.max(z, 2)
    tl.store(maxima + at, tl.where(tl.max((z != z).to(tl.int32), 2) > 0, nan(), top), inside)
    if sums is not None:
        tl.store(sums + at, tl.sum(tl.exp(z - tl.where(top > -INF, top, 0.0)[:, :, None]), 2), inside)


@triton.jit(do_not_specialize=["rows", "capacity", "width"])
def enlist(hot, counts, rows, capacity, width, members, lengths, SPAN: tl.constexpr):
    """List each group's wanted cells. Their order varies, and changes no result."""
    cell = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    row, slot = cell // width, cell % width
    wanted = slot < tl.load(counts + row, row < rows, 0)
    group = tl.load(hot + row * capacity + slot, wanted, 0).to(tl.int64)
    place = tl.atomic_add(lengths + group, 1, wanted, sem="relaxed")
    tl.store(members + group * rows + place, cell, wanted)


@triton.jit(do_not_specialize=["rows", "width", "parts"])
def fill_cells(
    input, weight, bias, softcap, rows, classes, width, members, lengths, parts, cells,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr, BATCH: tl.constexpr,
):
    """Multiply a group again, by the rows that want it. `parts` programs share them."""
    group, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    length, lane = tl.load(lengths + group), tl.arange(0, GROUP)
    for first in range(part * BATCH, length, parts * BATCH):
        place = first + tl.arange(0, BATCH)
        cell = tl.load(members + group * rows + place, place < length, 0)
        z = logits_of(
            input, weight, bias, cell // width, place < length, group * GROUP + lane, classes,
            FEATURES, DEPTH, PRECISION,
        )
        at = cells + cell.to(tl.int64)[:, None] * GROUP + lane[None, :]
        tl.store(at, capped(z, softcap), (place < length)[:, None])
