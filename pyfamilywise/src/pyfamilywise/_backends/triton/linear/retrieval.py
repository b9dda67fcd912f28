"""The three retrievals. Each scans the layer, picks each row's *hot* groups from what the scan
kept, fills their cells, and finishes on those."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...._linear.logits import slices, without
from ...._linear.records import Layer, Options, Retrieved, empty_retrieved
from ..launching import ceil_div, launch
from . import products, samples, supports
from .operands import BLOCK, GROUP, along_rows, operands

Call = dict[str, Any]

# Rows are taken in chunks, so that memory stops growing at these.
MOST_SCANNED = 2**25  # Cells that are summed up, at 16 bytes each.
MOST_FILLED = 2**21  # Cells that are held whole, at 128 bytes each.
_ROWS_PER_PART = 1024
_BY_ROW = {"input", "labels", "losses", "normaliser", "sizes", "lists", "shares"}
_BY_ROW |= {"hot", "gains", "counts"}


def _chunks(call: Call, most: int) -> Iterator[Call]:
    """The same call, on up to `most` rows at a time."""
    tile = call["TILE"]
    for rows in slices(call["rows"], most // tile * tile or max(1, most)):
        own = {name: x[rows] for name, x in call.items() if name in _BY_ROW and x is not None}
        first_row = call.get("first_row", 0) + rows.start
        yield call | own | {"rows": rows.stop - rows.start, "first_row": first_row}


def _table(call: Call, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return call["input"].new_empty((call["rows"], width), dtype=dtype)


def _scan(call: Call, with_sums: bool) -> Call:
    groups, tile = call["groups"], call["TILE"]
    kept = {"maxima": _table(call, groups), "sums": _table(call, groups) if with_sums else None}
    programs = ceil_div(call["rows"], tile) * ceil_div(call["classes"], tile)
    launch(products.scan_layer, programs, call, **kept, WIDE=tile, num_warps=tile // 16)
    return kept


def _cells(call: Call, width: int) -> Tensor:
    """The logits of each row's first `counts` hot groups, in a table with room for `width`."""
    rows, groups, hot = call["rows"], call["groups"], call["hot"]
    cells, lengths = _table(call, width * GROUP), hot.new_zeros(groups, dtype=torch.int32)
    lists = {"members": lengths.new_empty((groups, rows)), "lengths": lengths, "width": width}
    programs = ceil_div(rows * width, BLOCK)
    launch(products.enlist, programs, call, **lists, capacity=hot.shape[1], SPAN=BLOCK)
    parts = ceil_div(rows, _ROWS_PER_PART)
    launch(products.fill_cells, groups * parts, call, **lists, parts=parts, cells=cells)
    return cells


def _outputs(out: Retrieved) -> Call:
    sizes, classes, shares = out.lists
    lists = {"sizes": sizes, "lists": classes, "shares": shares, "room": classes.shape[1]}
    return {"losses": out.losses, "normaliser": out.normaliser, **lists}


def support(layer: Layer, labels: Tensor, options: Options) -> Retrieved:
    out = empty_retrieved(layer, labels, options, draws=False)
    call = operands(layer, labels, options) | _outputs(out)
    groups = call["groups"]
    for chunk in _chunks(call, MOST_SCANNED // groups):
        chunk["hot"] = _table(chunk, groups, torch.int32)
        chunk["counts"] = _table(chunk, 1, torch.int32)
        along_rows(supports.choose_supports, chunk["rows"], groups, chunk | _scan(chunk, False))
        width = max(1, int(chunk["counts"].cpu().max()))  # This waits for the device.
        for part in _chunks(chunk, MOST_FILLED // width):
            # The tile owes nothing to the width, so new data never compiles a new kernel.
            part |= {"width": width, "cells": _cells(part, width)}
            along_rows(supports.list_supports, part["rows"], call["classes"], part)
            del part["cells"]
    return out


def sample(layer: Layer, labels: Tensor, options: Options, seed: Tensor | None) -> Retrieved:
    out = empty_retrieved(layer, labels, options, draws=seed is not None)
    call = operands(layer, labels, options) | _outputs(out)
    call["seed"] = seed
    groups = call["groups"]
    width = call["width"] = max(1, min(groups, call["room"] + call["listed"]))
    for chunk in _chunks(call, min(MOST_SCANNED // groups, MOST_FILLED // width)):
        chunk["hot"], chunk["gains"] = _table(chunk, width, torch.int32), _table(chunk, width)
        chunk["counts"], rows = _table(chunk, 1, torch.int32), chunk["rows"]
        along_rows(samples.choose_samples, rows, groups, chunk | _scan(chunk, True))
        along_rows(samples.list_samples, rows, width * GROUP, chunk, cells=_cells(chunk, width))
    return out


def top(layer: Layer, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A row's n best classes lie in the n groups with the largest maxima."""
    call = operands(layer, excluded, Options(-1))
    classes, groups = call["classes"], call["groups"]
    wanted = min(k + excluded.shape[1], classes)
    width = min(wanted + 1, groups)
    values, indices = _table(call, k), _table(call, k, torch.int64)
    for chunk in _chunks(call, min(MOST_SCANNED // groups, MOST_FILLED // width)):
        # The last group always comes last, so that its padding can be cut off.
        best = _scan(chunk, False)["maxima"][:, :-1].topk(width - 1, sorted=False).indices
        hot = chunk["hot"] = torch.nn.functional.pad(best, (0, 1), value=groups - 1).contiguous()
        chunk["counts"] = hot.new_full((len(hot),), width)
        found, places = _cells(chunk, width)[:, : classes - (groups - width) * GROUP].topk(wanted)
        own = hot.gather(1, places // GROUP) * GROUP + places % GROUP
        rows = slice(chunk["first_row"], chunk["first_row"] + len(hot))
        values[rows], indices[rows] = without(found, own, chunk["labels"], k)
    return values, indices
