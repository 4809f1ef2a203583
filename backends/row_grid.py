"""Fits a short index list into a masking kernel's arguments, which saves uploading it."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from maskops.backends.operands import NO_INDEX, Operands
from maskops.rows import Selection

_MOST_PLACES = 64
_BIT = [1 << place for place in range(_MOST_PLACES)].__getitem__


class RowGrid(NamedTuple):
    """Place p pairs logits row `first + p * step` with bitmask row `mask_first + p * mask_step`."""

    places: list[int]
    size: int
    first: int
    step: int
    mask_first: int
    mask_step: int

    def operands(self, logits: int, bitmask: int, layout: tuple[int, ...]) -> Operands:
        places, size, first, step, mask_first, mask_step = self
        row_stride, column_stride, columns, mask_row_stride, word_stride, words, offset = layout
        skipped = (1 << size) - 1 - sum(map(_BIT, places))
        return (
            logits + first * row_stride, bitmask + mask_first * mask_row_stride, size, size, size,
            0, skipped, 0, *NO_INDEX,
            step * row_stride, column_stride, columns,
            mask_step * mask_row_stride, word_stride, words, offset,
        )  # fmt: skip


def row_grid(selection: Selection) -> RowGrid | None:
    """None unless the rows, and their masks alike, lie on few evenly spaced places."""
    entries, _, _, rows, mask_rows = selection
    if not (isinstance(rows, list) and 0 < entries <= _MOST_PLACES and selection.is_checked):
        return None
    first, step, places = _spacing(rows)
    mask_first, mask_step, mask_places = (
        _spacing(mask_rows) if isinstance(mask_rows, list) else (first, step, places)
    )
    size = max(places) + 1
    if size > _MOST_PLACES or mask_places != places:
        return None
    return RowGrid(places, size, first, step, mask_first, mask_step)


def _spacing(rows: list[int]) -> tuple[int, int, list[int]]:
    first = min(rows)
    offsets = [row - first for row in rows] if first else rows
    step = gcd(*offsets) or 1
    return first, step, [offset // step for offset in offsets] if step > 1 else offsets
