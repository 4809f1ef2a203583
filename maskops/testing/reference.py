"""The contract as plain loops and float64 arithmetic, sharing no code with any backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_ROUNDING = 2e-5
"""How close to the top-p or min-p cut, relatively, a token may fall either way."""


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
        if not 0 <= row < height or mask_row == -1:
            continue
        words = bitmask[mask_row] if 0 <= mask_row < len(bitmask) else []
        for column in range(width):
            token = vocab_offset + column
            if vocab_size is not None and token >= vocab_size:
                continue
            if token >= 32 * len(words) or not words[token // 32] >> (token % 32) & 1:
                forbidden[row][column] = True
    return forbidden


def candidates_in_order(values: Any, forbidden: Any) -> Any:
    """The columns that may be chosen, best first; none if one of them is NaN."""
    columns = np.flatnonzero(~forbidden & (values != -math.inf))
    if np.isnan(values[columns]).any():
        return columns[:0]
    columns = columns[np.lexsort((columns, -values[columns]))]
    return columns[:1] if len(columns) and values[columns[0]] == math.inf else columns


class Distribution(NamedTuple):
    order: Any
    log_weights: Any
    """For each of `order`, with the first at 0."""
    surely_kept: int
    possibly_kept: int

    def log_total(self, count: int) -> float:
        return math.log(np.exp(self.log_weights[:count]).sum())


def distribution(
    values: Any,
    forbidden: Any,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    top_p_after: Sequence[str] = ("top_k",),
) -> Distribution:
    """What one row of float64 logits is drawn from, at a positive temperature."""
    order = candidates_in_order(values, forbidden)
    if len(order) < 2:
        return Distribution(order, np.zeros(len(order)), len(order), len(order))
    log_weights = (values[order] - values[order[0]]) / temperature
    weights = np.exp(log_weights)
    before = np.cumsum(weights) - weights
    counts = []
    for slack in (1 - _ROUNDING, 1 + _ROUNDING):
        passes = {
            "top_k": np.arange(len(order)) < (top_k if top_k > 0 else len(order)),
            "min_p": (weights * slack >= min_p) | (weights == 1),
        }
        counted = np.logical_and.reduce([weights >= 0, *(passes[name] for name in top_p_after)])
        in_nucleus = (before < slack * top_p * weights[counted].sum()) | (top_p == 1)
        counts.append(max(1, int((passes["top_k"] & passes["min_p"] & in_nucleus).sum())))
    return Distribution(order, log_weights, *counts)
