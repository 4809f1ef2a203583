"""The contract as plain loops, sharing no code with any backend."""

from __future__ import annotations

import math
from collections.abc import Sequence


def forbidden_places(
    shape: tuple[int, int],
    bitmask: Sequence[Sequence[int]],
    *,
    vocab_size: int | None = None,
    indices: Sequence[int] | None = None,
    bitmask_indices: Sequence[int] | None = None,
    vocab_offset: int = 0,
) -> list[list[bool]]:
    height, width = shape
    forbidden = [[False] * width for _ in range(height)]
    for entry, row in enumerate(range(height) if indices is None else indices):
        mask_row = row if bitmask_indices is None else bitmask_indices[entry]
        if not (0 <= row < height and 0 <= mask_row < len(bitmask)):
            continue
        words = bitmask[mask_row]
        for column in range(width):
            token = vocab_offset + column
            if vocab_size is not None and token >= vocab_size:
                continue
            if token >= 32 * len(words) or not words[token // 32] >> (token % 32) & 1:
                forbidden[row][column] = True
    return forbidden


def best_token(values: Sequence[float], forbidden: Sequence[bool], vocab_offset: int) -> int:
    best = None
    for column, value in enumerate(values):
        if forbidden[column]:
            continue
        if math.isnan(value):
            return vocab_offset + column
        if best is None or value > values[best]:
            best = column
    return -1 if best is None else vocab_offset + best
