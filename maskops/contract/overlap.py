"""Checks that logits can be written: no two elements share memory, nor any with the bitmask."""

from __future__ import annotations

import math
import sys
from types import SimpleNamespace

import numpy as np

from maskops.arrays.library import Array, Layout, rows_and_width
from maskops.contract.spec import Spec


def most_distinct_rows(layout: Layout) -> int:
    """How many rows these strides can hold before two elements share a byte."""
    size, width = layout.itemsize, layout.width
    row_step, column_step = abs(layout.row_stride), abs(layout.column_stride)
    if width > 1 and column_step < size:
        return 0
    if width == 0 or row_step >= (width - 1) * column_step + size:
        return sys.maxsize
    if row_step < size:
        return 1
    if row_step % size == column_step % size == 0:
        common = math.gcd(row_step, column_step)
        return column_step // common if row_step // common < width else sys.maxsize
    # Packed records: find the first row that starts within an element of some column.
    starts = np.arange(1, width, dtype=np.int64) * column_step
    rows = np.maximum((starts - size) // row_step + 1, 1)
    return int(rows[rows * row_step < starts + size].min(initial=sys.maxsize))


def overlapping_gaps(spec: Spec, logits_rows: int, bitmask_rows: int) -> tuple[int, int]:
    """The two arrays' spans meet if the bitmask's address less the logits' is strictly between."""
    start, stop = spec.logits.byte_span(logits_rows)
    mask_start, mask_stop = spec.bitmask.byte_span(bitmask_rows)
    return start - mask_stop, stop - mask_start


def check_writable(spec: Spec, logits: Array, bitmask: Array) -> None:
    layout, rows, bitmask_rows = spec.logits, rows_and_width(logits)[0], rows_and_width(bitmask)[0]
    if not layout.writable:
        raise ValueError("logits is read-only; expected a writable array")
    if rows > most_distinct_rows(layout):
        raise ValueError(
            f"logits overlaps itself (shape {tuple(logits.shape)}, byte strides "
            f"{layout.row_stride} and {layout.column_stride}); "
            "expected each element to have memory of its own"
        )
    address, mask_address = layout.library.address(logits), spec.bitmask.library.address(bitmask)
    least, most = overlapping_gaps(spec, rows, bitmask_rows)
    if (
        least < mask_address - address < most
        and layout.device.kind != "meta"
        and address
        and mask_address
        and np.shares_memory(
            _outline(address, rows, layout), _outline(mask_address, bitmask_rows, spec.bitmask)
        )
    ):
        raise ValueError("bitmask shares memory with logits; expected separate arrays")


def _outline(address: int, rows: int, layout: Layout) -> Array:
    """An array over the same addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"<u{layout.itemsize}",
        "shape": (rows, layout.width),
        "strides": (layout.row_stride, layout.column_stride),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
