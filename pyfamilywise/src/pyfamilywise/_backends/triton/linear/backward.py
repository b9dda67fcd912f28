"""The backward pass's kernels. No sum depends on the order in which programs run.

A row's *entries* are its labels, and then its list. A *dense* row has no list, since its support is
kept as bits or its logits are not finite. The input's gradient picks the weight's rows entry by
entry. The weight's gradient goes group by group, and multiplies only the rows that touch each.
"""

import triton
import triton.language as tl

from .products import GROUP, cap_slope, dot, logits_of, nan, read
from .rows import UNSPECIALISED, append, label_at, own_rows

# fmt: off

@triton.jit
def _sizes(sizes, row, present, room):
    """Each row's size as `Lists` has it, and the length of its list."""
    size = tl.zeros(row.shape, tl.int32)
    if sizes is not None:
        size = tl.load(sizes + row, present, 0)
    return size, tl.where((size < 0) | (size > room), 0, size)


@triton.jit
def _sloped(value, row, inside, entry, listed, room, slopes):
    if slopes is not None:
        value *= tl.load(slopes + row * (listed + room) + entry, inside, 0.0)
    return value


@triton.jit
def _of_labels(row, present, entry, labels, label_scale, listed, classes, ignore_index, room, slopes):
    """Those labels, or -1 where there is none, and the gradient on their logits."""
    k = label_at(labels, row, present, entry, listed, classes, ignore_index)
    value = -tl.load(label_scale + row * listed + entry, k >= 0, 0.0)
    return k, _sloped(value, row, k >= 0, entry, listed, room, slopes)


@triton.jit
def _of_list(row, present, inside, place, size, listed, shares, scale, room, slopes):
    """The gradient on the logits at those places of the lists."""
    own = tl.load(scale + row, present, 0.0)
    if shares is not None:
        value = own * tl.load(shares + row * room + place, inside, 0.0)
    else:
        value = own / size
    return _sloped(tl.where(inside, value, 0.0), row, inside, listed + place, listed, room, slopes)


@triton.jit
def _entries(
    row, present, entry, size, length, labels, label_scale, listed, classes, ignore_index,
    lists, shares, scale, room, slopes,
):
    """Those entries' classes, or -1 where there is none, and the gradient on their logits."""
    k, value = _of_labels(
        row, present & (entry < listed), entry, labels, label_scale, listed, classes, ignore_index, room, slopes,
    )
    if lists is not None:
        inside, place = present & (entry >= listed) & (entry < listed + length), entry - listed
        k = tl.where(inside, tl.load(lists + row * room + place, inside, 0), k)
        value += _of_list(row, present, inside, place, size, listed, shares, scale, room, slopes)
    return k, value


@triton.jit
def _picked(weight, k, feature, FEATURES: tl.constexpr, DTYPE: tl.constexpr):
    at, inside = k[:, :, None] * FEATURES + feature, (k >= 0)[:, :, None] & (feature < FEATURES)
    return tl.load(weight + at, inside, 0.0).to(DTYPE).to(tl.float32)


@triton.jit
def _bits(lists, row, wanted, k, room):
    group = (k // GROUP)[None, :]
    word = tl.load(lists + row[:, None] * room + group, wanted[:, None] & (group < room), 0)
    return (word >> (k % GROUP).to(tl.int32)[None, :]) & 1 != 0


@triton.jit
def _add_product(total, x, g, PRECISION: tl.constexpr):
    """`total + x @ g` for float32 g, which goes to 16-bit tensor cores as two terms."""
    if PRECISION != "half":
        total = dot(x, g, total, PRECISION)
    elif x.dtype == tl.bfloat16:
        high = g.to(x.dtype)
        total = tl.dot(x, (g - high.to(tl.float32)).to(x.dtype), tl.dot(x, high, total))
    else:  # A gradient may lie outside float16's range.
        unit = tl.maximum(tl.max(tl.abs(g), 0, keep_dims=True) / 2**14, 1e-30)
        high = (g / unit).to(x.dtype)
        total += unit * tl.dot(x, (g / unit - high.to(tl.float32)).to(x.dtype), tl.dot(x, high))
    return total


@triton.jit(do_not_specialize=UNSPECIALISED)
def find_slopes(
    input, weight, bias, softcap, rows, classes, labels, label_scale, listed, ignore_index,
    sizes, lists, shares, scale, room, slopes,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
):
    """The cap's slope at each entry."""
    row, present = own_rows(rows, ROWS)
    size, length = _sizes(sizes, row, present, room)
    for first in range(0, listed + tl.max(length), ENTRIES):
        entry = first + tl.arange(0, ENTRIES)[None, :]
        k, _ = _entries(
            row, present, entry, size, length, labels, label_scale, listed, classes, ignore_index, lists,
            shares, scale, room, None,
        )
        terms = tl.zeros((ROWS, ENTRIES, BLOCK), tl.float32)
        for begin in range(0, FEATURES, BLOCK):
            feature = begin + tl.arange(0, BLOCK)[None, None, :]
            h = _picked(input, tl.where(present, row, -1), feature, FEATURES, tl.float32)
            terms += h * _picked(weight, k, feature, FEATURES, input.dtype.element_ty)
        z = tl.sum(terms, 2)
        if bias is not None:
            z += tl.load(bias + k, k >= 0, 0.0).to(tl.float32)
        tl.store(slopes + row * (listed + room) + entry, cap_slope(z, softcap), k >= 0)


@triton.jit(do_not_specialize=["rows", "parts"])
def sum_dense_rows(
    input, weight, bias, softcap, rows, classes, sizes, lists, room, parts, partial,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    BATCH: tl.constexpr, BLOCK: tl.constexpr,
):
    """The sum of the weight's rows over each support that is kept as bits, in `parts` parts."""
    program, batches, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(rows, BATCH), tl.cdiv(FEATURES, BLOCK)
    row = program % batches * BATCH + tl.arange(0, BATCH)
    feature, part = program // batches % blocks * BLOCK + tl.arange(0, BLOCK), program // batches // blocks
    dense = tl.load(sizes + row, row < rows, 0) > room
    if tl.max(dense.to(tl.int32)) > 0:
        total = tl.zeros((BLOCK, BATCH), tl.float32)
        for step in range(part, tl.cdiv(classes, DEPTH), parts):
            k = step * DEPTH + tl.arange(0, DEPTH)
            g = _bits(lists, row, dense, k, room).to(tl.float32)
            w = tl.trans(read(weight, k, k < classes, feature, FEATURES, input.dtype.element_ty))
            if softcap is not None:
                z = logits_of(input, weight, bias, row, dense, k, classes, FEATURES, DEPTH, PRECISION)
                total = _add_product(total, w, tl.trans(g * cap_slope(z, softcap)), PRECISION)
            else:
                total = dot(w, tl.trans(g).to(w.dtype), total, PRECISION)
        at = partial + (row * parts + part)[None, :] * FEATURES + feature[:, None]
        tl.store(at, total, dense[None, :] & (feature < FEATURES)[:, None])


@triton.jit(do_not_specialize=[*UNSPECIALISED, "parts"])
def input_gradient(
    input, weight, rows, classes, labels, label_scale, listed, ignore_index,
    sizes, lists, shares, scale, room, slopes, parts, partial, out,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
):
    program, batches = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    row = program % batches * ROWS + tl.arange(0, ROWS)[:, None]
    feature, present = program // batches * BLOCK + tl.arange(0, BLOCK)[None, :], row < rows
    size, length = _sizes(sizes, row, present, room)
    terms = tl.zeros((ROWS, ENTRIES, BLOCK), tl.float32)
    for first in range(0, listed + tl.max(length), ENTRIES):
        entry = first + tl.arange(0, ENTRIES)[None, :]
        k, value = _entries(
            row, present, entry, size, length, labels, label_scale, listed, classes, ignore_index, lists,
            shares, scale, room, slopes,
        )
        terms += value[:, :, None] * _picked(weight, k, feature[:, None, :], FEATURES, input.dtype.element_ty)
    total = tl.sum(terms, 1)
    if partial is not None:
        dense = size > room
        level = tl.load(scale + row, dense, 0.0) / tl.maximum(size, 1)
        for part in range(parts * tl.max(dense.to(tl.int32))):
            at = partial + (row * parts + part) * FEATURES + feature
            total += level * tl.load(at, dense & (feature < FEATURES), 0.0)
    tl.store(out + row * FEATURES + feature, tl.where(size < 0, nan(), total), present & (feature < FEATURES))


@triton.jit(do_not_specialize=UNSPECIALISED)
def mark_groups(
    rows, classes, groups, labels, label_scale, listed, ignore_index, sizes, lists, shares, scale, room,
    marks, ROWS: tl.constexpr, SPAN: tl.constexpr,
):
    """Where a row touches a group, the mark is `1 + row * (room + 1) + left`.

    `left` counts the row's list from its first class in that group to its end.
    """
    row, present = own_rows(rows, ROWS)
    size, length = _sizes(sizes, row, present, room)
    base = 1 + row * (room + 1)
    for first in range(0, listed + tl.max(length), SPAN):
        entry = first + tl.arange(0, SPAN)[None, :]
        k, _ = _entries(
            row, present, entry, size, length, labels, label_scale, listed, classes, ignore_index, lists,
            shares, scale, room, None,
        )
        mark = base + tl.where(entry < listed, 0, listed + length - entry)
        tl.atomic_max(marks + k // GROUP * rows + row, mark.to(marks.dtype.element_ty), k >= 0, sem="relaxed")
    if lists is not None:
        for first in range(0, tl.max(tl.where(size != length, groups, 0)), SPAN):
            group = first + tl.arange(0, SPAN).to(tl.int64)[None, :]
            word = tl.load(lists + row * room + group, (size > room) & (group < groups), 0)
            tl.store(marks + group * rows + row, base, (word != 0) | (size < 0) & (group < groups))


@triton.jit(do_not_specialize=["rows"])
def pack_marks(marks, groups, lengths, rows, ROWS: tl.constexpr, SPAN: tl.constexpr):
    """Move each group's marks to the front of its line, in order."""
    group, present = own_rows(groups, ROWS)
    length = tl.zeros(group.shape, tl.int32)
    for first in range(0, rows, SPAN):
        row = first + tl.arange(0, SPAN)[None, :]
        mark = tl.load(marks + group * rows + row, present & (row < rows), 0)
        tl.debug_barrier()
        place, length = append(mark > 0, length)
        tl.store(marks + group * rows + place, mark, mark > 0)
    tl.store(lengths + group, length, present)


@triton.jit(do_not_specialize=["rows", "groups", "ignore_index"])  # One label a row needs no loop.
def weight_gradient(
    input, weight, bias, softcap, rows, classes, labels, label_scale, listed, ignore_index,
    sizes, lists, shares, scale, room, slopes, marks, lengths, per_class, per_feature,
    groups, out, places, by_bias, touched,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    BATCH: tl.constexpr, BLOCK: tl.constexpr,
):
    """Fills whichever of `out`, `by_bias` and `touched` is given. A class's row in `out` is its
    number in `places`, if given, where -1 leaves it out."""
    # Neighbouring programs share a block of the input's features, which then stays in the cache.
    group, block = (tl.program_id(0) % groups).to(tl.int64), tl.program_id(0) // groups
    k, feature = group * GROUP + tl.arange(0, GROUP), block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, GROUP), tl.float32)
    column_sums, reached = tl.zeros((GROUP,), tl.float32), tl.zeros((GROUP,), tl.int32)
    marked = tl.load(lengths + group)
    for first in tl.range(0, marked, BATCH, num_stages=1):
        place = first + tl.arange(0, BATCH)
        present = place < marked
        mark = tl.load(marks + group * rows + place, present, 1) - 1
        row = (mark // (room + 1)).to(tl.int64)
        size, length = _sizes(sizes, row, present, room)
        g = tl.zeros((BATCH, GROUP), tl.float32)
        if lists is not None:
            if shares is None:
                dense = size > room
                level = tl.load(scale + row, dense, 0.0) / size
                g = tl.where(_bits(lists, row, dense, k, room), level[:, None], g)
                if softcap is not None:
                    if tl.max(dense.to(tl.int32)) > 0:
                        z = logits_of(input, weight, bias, row, dense, k, classes, FEATURES, DEPTH, PRECISION)
                        g *= cap_slope(z, softcap)
            # A list rises, so its classes in this group are among the next 32, and in the lanes' order.
            left, lane = (mark % (room + 1)).to(tl.int32)[:, None], tl.arange(0, GROUP)[None, :]
            start = length[:, None] - left
            own = tl.load(lists + row[:, None] * room + start + lane, lane < left, -GROUP)
            word = tl.sum((own // GROUP == group.to(tl.int32)).to(tl.int32) << (own & (GROUP - 1)), 1, keep_dims=True)
            inside = (word >> lane) & 1
            g += _of_list(
                row[:, None], present[:, None], inside != 0, start + tl.cumsum(inside, 1) - 1, size[:, None],
                listed, shares, scale, room, slopes,
            )
            g = tl.where((size < 0)[:, None], nan(), g)

        for entry in range(listed):
            label, value = _of_labels(
                row, present, entry, labels, label_scale, listed, classes, ignore_index, room, slopes,
            )
            g += tl.where(label[:, None] == k.to(tl.int32)[None, :], value[:, None], 0.0)

        if out is not None:
            h = read(input, row, present, feature, FEATURES, input.dtype.element_ty)
            total = _add_product(total, tl.trans(h), g, PRECISION)
        if by_bias is not None:
            column_sums += tl.sum(g, 0)
        if touched is not None:
            reached += tl.sum((g != 0).to(tl.int32), 0)

    if by_bias is not None:
        tl.store(by_bias + k, column_sums, (k < classes) & (block == 0))
    if touched is not None:
        tl.store(touched + k, reached > 0, k < classes)
    if out is not None:
        if per_class is not None:
            factor = tl.load(per_class + k, k < classes, 0.0)[None, :]
            total += factor * tl.load(per_feature + feature, feature < FEATURES, 0.0)[:, None]
        line = tl.where(k < classes, k, -1)
        if places is not None:
            line = tl.load(places + k, k < classes, -1)
        inside = (line >= 0)[None, :] & (feature < FEATURES)[:, None]
        tl.store(out + line[None, :] * FEATURES + feature[:, None], total, inside)
