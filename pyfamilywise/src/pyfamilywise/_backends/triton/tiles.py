"""How the Triton kernels address a row: as groups of neighbouring classes, several to a tile."""

import triton
import triton.language as tl

from ... import _spec

PEAK, TAU, CUT, COUNT, SHARE = map(tl.constexpr, range(_spec.FIELDS))
INF = tl.constexpr(float("inf"))
# Nothing is gained by compiling a kernel again for special values of these.
UNSPECIALISED = ["groups", "ignore_index", "smoothing_bits", "mass_bits", "rows"]


@triton.jit
def row_start(base, row, inner, outer_stride, inner_stride):
    """`row` is 64-bit, and so is every offset."""
    return base + row // inner * outer_stride + row % inner * inner_stride


@triton.jit
def classes_of(group, GROUP: tl.constexpr):
    return group.to(tl.int64)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def aligned_start(base, row, inner, outer_stride, inner_stride, SHIFTED: tl.constexpr):
    """Where the row's first group starts, and by how many places that is before its first class.

    Rows of an odd length start anywhere, and vector loads need groups that start at multiples of 16.
    """
    if SHIFTED:
        start, shift = base + row * outer_stride // 16 * 16, row * outer_stride % 16
    else:
        start, shift = row_start(base, row, inner, outer_stride, inner_stride), row * 0
    return start, shift


@triton.jit
def within(k, classes):
    return (k >= 0) & (k < classes)


@triton.jit
def places_of(tile, shift, classes, GROUP: tl.constexpr, TILE: tl.constexpr):
    """A tile's places, counted from its start in 32 bits, and which of them hold a class.

    Where all do, the tile is *interior*, and needs no mask, which would keep its loads narrow.
    """
    place = tl.arange(0, TILE)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    first = tile * (TILE * GROUP) - shift
    low = tl.maximum(-first, 0).to(tl.int32)
    high = tl.minimum(classes - first, TILE * GROUP).to(tl.int32)
    return place, (place >= low) & (place < high), high - low == TILE * GROUP


@triton.jit
def from_bits(bits):
    """Triton would round a float argument to 32 bits, so a double travels as an integer."""
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def read_label(labels, row, classes, ignore_index):
    """The row's label (-1 if it has none in range), and whether the row is ignored."""
    label = row * 0 - 1
    ignored = label >= 0
    if labels is not None:
        given = tl.load(labels + row)
        ignored = given == ignore_index
        label = tl.where((given >= 0) & (given < classes) & ~ignored, given, label)
    return label, ignored


@triton.jit
def label_share(label, weight, smoothing):
    share = tl.where(label >= 0, 1 - smoothing, 0.0)
    if weight is not None:
        share *= tl.load(weight + tl.maximum(label, 0)).to(tl.float64)
    return share


@triton.jit
def spread_shares(proportions, stride, weight, smoothing, k, classes, COMPUTE: tl.constexpr):
    """Each class's share of the target, after smoothing and weights, but for a label's own."""
    shares = tl.where(within(k, classes), (smoothing / classes).to(COMPUTE), 0.0)
    if proportions is not None:
        y = tl.load(proportions + k * stride, within(k, classes), 0.0).to(COMPUTE)
        shares += y * (1 - smoothing).to(COMPUTE)
    if weight is not None:
        shares *= tl.load(weight + k, within(k, classes), 0.0)
    return shares
