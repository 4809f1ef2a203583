"""The CPU masking kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from maskops.backends.arguments import MaskArguments
from maskops.backends.cpu_numba.bitmask import (
    ALL,
    SCAN_COLUMNS,
    Mask,
    Share,
    function,
    inlined,
    is_scannable,
    open_mask,
    own_entries,
    read_integer,
    scan,
    word_at,
)
from maskops.backends.cpu_numba.vectors import (
    SCAN_WORDS,
    as_logit,
    blend_column,
    blend_lanes,
    count_bits,
    fill_lanes,
    load_word,
    lowest_bit,
    record_loader,
    size_of,
    store,
)


class MaskCall(NamedTuple):
    share: Share
    mask: MaskArguments


_load_call = record_loader(MaskCall)


@inlined
def _mask_one_by_one(fill: Any, row: int, stride: int, mask: Mask, start: int, stop: int) -> None:
    for column in range(start, stop, 32):
        forbidden = ~word_at(mask, column) & ((1 << min(32, stop - column)) - 1)
        while forbidden:
            store(row + (column + lowest_bit(forbidden)) * stride, fill)
            forbidden &= forbidden - 1


@inlined
def _mask_row(fill: Any, row: int, stride: int, columns: int, mask: Mask) -> int:
    size = size_of(fill)
    if stride != size:
        _mask_one_by_one(fill, row, stride, mask, 0, columns)
        return columns
    # Start the vectors on a cache line, so that none straddles two.
    start = min(columns, (-row & 63) // size)
    stop = start + (columns - start) // 32 * 32
    _mask_one_by_one(fill, row, size, mask, 0, start)
    _mask_one_by_one(fill, row, size, mask, stop, columns)
    touched = columns // 64  # The scan's own share.
    for first in range(start, stop, SCAN_COLUMNS):
        busy = scan(mask, first, ALL)
        if busy == 0:
            continue
        words = min(SCAN_WORDS, (stop - first) // 32)
        if scan(mask, first, 0) == 0:
            for word in range(words):
                fill_lanes(row + (first + 32 * word) * size, fill)
            touched += 32 * words
            continue
        if (
            is_scannable(mask, first) and 3 * count_bits(busy) > SCAN_WORDS
        ):  # Quicker without branches.
            address, _, _, offset = mask
            address += 4 * ((offset + first) >> 5)
            shift = (offset + first) & 31
            for word in range(words):
                bits = load_word(address + 4 * word)
                if shift:
                    bits = (bits | load_word(address + 4 * word + 4) << 32) >> shift
                blend_lanes(row + (first + 32 * word) * size, bits, fill)
            touched += 32 * words
            continue
        busy &= (1 << words) - 1
        while busy:
            column = first + 32 * lowest_bit(busy)
            blend_lanes(row + column * size, word_at(mask, column), fill)
            busy &= busy - 1
            touched += 32
    return touched


@function
def _mask_column_major(fill: Any, call: MaskArguments, start: int, stop: int) -> None:
    """Walks the memory in order. A column's bits come from the same place in each row's word."""
    geometry, size = call.geometry, size_of(fill)
    words = np.empty(stop - start, np.uint32)
    whole = len(words) & -8
    for first in range(0, geometry.columns, 32):
        everywhere = ALL
        for row in range(len(words)):
            words[row] = word_at(open_mask(call, start + row), first)
            everywhere &= words[row]
        forbidden = ~everywhere & ((1 << min(32, geometry.columns - first)) - 1)
        while forbidden:
            bit = lowest_bit(forbidden)
            column = call.arrays.logits + (first + bit) * geometry.column_stride + start * size
            for row in range(0, whole, 8):
                blend_column(column + row * size, np.int64(words.ctypes.data) + 4 * row, bit, fill)
            for row in range(whole, len(words)):
                if not words[row] >> bit & 1:
                    store(column + row * size, fill)
            forbidden &= forbidden - 1


def mask_rows(pointer: Any) -> int:
    """Takes one pointer, as a thread's entry point must. It is to a `MaskCall`, and its type tells
    the logits' size."""
    share, call = _load_call(pointer)
    geometry, budget = call.geometry, share.budget
    fill, (entry, stop) = as_logit(pointer, geometry.fill), own_entries(share)
    if geometry.row_stride == size_of(fill) and not call.rows.itemsize and stop - entry > 1:
        _mask_column_major(fill, call, entry, stop)
        return stop
    while budget > 0 and entry < stop:
        row = read_integer(call.rows, entry, entry)
        mask = open_mask(call, read_integer(call.mask_rows, entry, row))
        start = call.arrays.logits + row * geometry.row_stride
        budget -= _mask_row(fill, start, geometry.column_stride, geometry.columns, mask)
        entry += 1
    return entry
