"""The numba kernels for the CPU. Both take raw addresses and byte strides.

A kernel has one argument, as a thread's entry point must: a pointer to its `packed` integers. The
pointer's type is an integer of the logits' size, and the first value is the bits of -inf.

Each works through the entries from `start` up to `stop`, and returns the next one once it has
touched more than `budget` logits. Given OpenMP's functions for its thread's number and its team's
size, it takes only its own share of them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

from maskops.backends.cpu_vectors import (
    SCAN_WORDS,
    blend_lanes,
    call_at,
    count_bits,
    fill_lanes,
    gather_lanes,
    lanewise_max,
    largest_lane,
    load_arguments,
    load_int64,
    load_lanes,
    load_word,
    size_of,
    softmax_mass,
    store,
    words_other_than,
)

ALL = 0xFFFF_FFFF
_SCAN_COLUMNS = 32 * SCAN_WORDS

Mask = tuple[int, int, int, int]
"""A bitmask row's address, word stride and word count, and the token of column 0."""

_helper = njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@_helper
def _word_at(mask: Mask, column: int) -> int:
    """The 32 bits from `column` on, with zeros past the bitmask's end."""
    address, stride, words, offset = mask
    index, shift = (offset + column) >> 5, (offset + column) & 31
    bits = load_word(address + index * stride) if index < words else 0
    if shift and index + 1 < words:
        bits |= load_word(address + (index + 1) * stride) << 32
    return (bits >> shift) & ALL


@_helper
def _is_inside(mask: Mask, column: int) -> bool:
    """Whether the bits of a scan's columns are all there, in neighbouring words."""
    _, stride, words, offset = mask
    return stride == 4 and offset + column + _SCAN_COLUMNS <= 32 * words


@_helper
def _scan(mask: Mask, column: int, word: int) -> int:
    """A bit for each of the next `SCAN_WORDS` words of columns; 0 where it is sure to be `word`."""
    address, _, _, offset = mask
    index, spill = (offset + column) >> 5, (offset + column) & 31 != 0
    if not _is_inside(mask, column):
        return ALL
    flags = words_other_than(address + 4 * index, word)
    return flags | words_other_than(address + 4 * index + 4, word) if spill else flags


@_helper
def _mask_one_by_one(fill: Any, row: int, stride: int, mask: Mask, start: int, stop: int) -> None:
    for column in range(start, stop, 32):
        forbidden = ~_word_at(mask, column) & ((1 << min(32, stop - column)) - 1)
        while forbidden:
            store(row + (column + trailing_zeros(forbidden)) * stride, fill)
            forbidden &= forbidden - 1


@_helper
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
    for first in range(start, stop, _SCAN_COLUMNS):
        busy = _scan(mask, first, ALL)
        if busy == 0:
            continue
        words = min(SCAN_WORDS, (stop - first) // 32)
        if _scan(mask, first, 0) == 0:
            for word in range(words):
                fill_lanes(row + (first + 32 * word) * size, fill)
            touched += 32 * words
            continue
        if (
            _is_inside(mask, first) and 3 * count_bits(busy) > SCAN_WORDS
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
            column = first + 32 * trailing_zeros(busy)
            blend_lanes(row + column * size, _word_at(mask, column), fill)
            busy &= busy - 1
            touched += 32
    return touched


@_helper
def _share(start: int, stop: int, thread_number: int, team_size: int) -> tuple[int, int]:
    """Cut as torch cuts a batch, so that each thread finds its rows in its own cache."""
    if not thread_number:
        return start, stop
    thread, threads = call_at(thread_number), call_at(team_size)
    return max(start, stop * thread // threads), stop * (thread + 1) // threads


def mask_rows(call: Any) -> int:
    (
        _, budget, start, stop, thread_number, team_size, logits, bitmask, rows, mask_rows,
        row_stride, column_stride, columns, mask_row_stride, word_stride, words, offset,
    ) = load_arguments(call, 17)  # fmt: skip
    fill, (entry, stop) = call[0], _share(start, stop, thread_number, team_size)
    while budget > 0 and entry < stop:
        row = load_int64(rows + 8 * entry) if rows else entry
        mask_row = load_int64(mask_rows + 8 * entry) if mask_rows else row
        mask = bitmask + mask_row * mask_row_stride, word_stride, words, offset
        budget -= _mask_row(fill, logits + row * row_stride, column_stride, columns, mask)
        entry += 1
    return entry


Row = tuple[int, int, int, int]
"""A logits row's address, stride and width, and how many of its columns the mask governs."""


@_helper
def _candidates(row: Row, mask: Mask, column: int, stop: int) -> int:
    governed = row[3] - column
    if governed >= 32 and stop - column >= 32:
        return _word_at(mask, column)
    bits = _word_at(mask, column) | (ALL << min(governed, 32)) if governed > 0 else ALL
    return bits & ((1 << min(32, stop - column)) - 1)


@_helper
def _lanes(fill: Any, row: Row, column: int, candidates: int) -> Any:
    address, stride, width, _ = row
    if stride == size_of(fill) and column + 32 <= width:
        return load_lanes(address + column * stride, candidates, fill)
    return gather_lanes(address + column * stride, stride, candidates, fill)


@_helper
def _mix(bits: Any) -> Any:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58_476D_1CE4_E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D0_49BB_1331_11EB)
    return bits ^ (bits >> np.uint64(31))


@_helper
def _stream(key: Any, counter: int) -> Any:
    return _mix(key + np.uint64(counter + 1) * np.uint64(0x9E37_79B9_7F4A_7C15))


@_helper
def _best_span(
    fill: Any, row: Row, mask: Mask, start: int, stop: int, span: int, scale: float, key: Any
) -> tuple[int, int]:
    """The first column of the winning span or -1, and how many logits were read.

    A span's Gumbel-max score is the log of its softmax mass plus noise, so that spans compete
    exactly as their tokens would, for one random number each.
    """
    best, best_top, best_bonus, read = -1, -math.inf, 0.0, 0
    for first in range(start, stop, span):
        end = min(stop, first + span)
        busy = (1 << ((end - first + 31) >> 5)) - 1
        if span == _SCAN_COLUMNS and end <= row[3]:
            busy &= _scan(mask, first, 0)
        tops, found = gather_lanes(0, 0, 0, fill), 0
        while busy:
            column = first + 32 * trailing_zeros(busy)
            candidates = _candidates(row, mask, column, end)
            if candidates:
                tops = lanewise_max(tops, _lanes(fill, row, column, candidates))
                found |= busy & -busy
                read += 32
            busy &= busy - 1
        if found == 0:
            continue
        top, bonus = largest_lane(tops), 0.0
        if math.isnan(top):
            return first, read
        wins = best < 0 or top > best_top
        if scale > 0 and math.isfinite(top):
            mass = 0.0
            while found:
                column = first + 32 * trailing_zeros(found)
                lanes = _lanes(fill, row, column, _candidates(row, mask, column, end))
                mass += softmax_mass(lanes, top, scale)
                found &= found - 1
            uniform = (np.int64(_stream(key, first) >> np.uint64(12)) + 0.5) * 2.0**-52
            bonus = math.log(mass / -math.log(uniform))
            if math.isfinite(best_top):
                wins = (top - best_top) * scale + bonus > best_bonus
        if wins:
            best, best_top, best_bonus = first, top, bonus
    return best, read


def choose_tokens(call: Any) -> int:
    (
        _, budget, start, stop, thread_number, team_size,
        logits, bitmask, mask_rows, scales, seed, ids, width,
        row_stride, column_stride, columns, mask_row_stride, word_stride, words, offset,
    ) = load_arguments(call, 20)  # fmt: skip
    fill, (entry, stop) = call[0], _share(start, stop, thread_number, team_size)
    while budget > 0 and entry < stop:
        mask_row = load_int64(mask_rows + 8 * entry) if mask_rows else entry
        mask = bitmask + mask_row * mask_row_stride, word_stride, words, offset
        row = logits + entry * row_stride, column_stride, width, columns if mask_row >= 0 else 0
        scale = np.int64(load_int64(scales + 8 * entry)).view(np.float64) if scales else 0.0
        key = _stream(_mix(np.uint64(seed)), entry)
        # Narrow down: a scan's worth of columns, then a word's, then one.
        first, end, span = 0, width, _SCAN_COLUMNS
        while span and first >= 0:
            key = _mix(key)
            first, read = _best_span(fill, row, mask, first, end, span, scale, key)
            end, span = min(width, first + span), span // 32
            budget -= read
        store(ids + 8 * entry, first + offset if first >= 0 else -1)
        budget -= width // 64
        entry += 1
    return entry
