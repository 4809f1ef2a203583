"""Rewrites an unusual bitmask as the sampler reads one: a row for each row, from column 0."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from maskops.backends.arguments import MaskArguments
from maskops.backends.triton.addressing import (
    Record,
    forbidden_words,
    grid_entry,
    pointer,
    read_index,
)

MERGE_BLOCK = tl.constexpr(1024)


class Merged(NamedTuple):
    bitmask: int
    words: int
    mask_rows: int
    """An int64 for each logits row: its own number, or -1 if it has no mask."""


class MergeArguments(NamedTuple):
    mask: MaskArguments
    merged: Merged


@triton.jit
def merge_masks(call: Record) -> None:
    """Each logits row gets the AND of the masks that the indices name for it."""
    arrays, geometry, listed = call.mask.arrays, call.mask.geometry, call.mask.listed
    row = grid_entry()
    if row >= arrays.logits_rows:
        return
    first_word = tl.program_id(0).to(tl.int64) * MERGE_BLOCK
    forbidden, own_row = tl.zeros([MERGE_BLOCK], tl.int32), tl.full([], -1, tl.int64)
    has_rows = call.mask.rows.itemsize != 0
    first = tl.where(has_rows, 0, row)
    while first < tl.where(has_rows, arrays.entries, row + 1):
        entry = tl.minimum(first + tl.arange(0, MERGE_BLOCK), arrays.entries - 1)
        target = read_index(call.mask.rows, listed, entry, entry)
        source = read_index(call.mask.mask_rows, listed, entry, target)
        is_missing = (source < -1) | (source >= arrays.bitmask_rows)
        source = tl.where(target == row, tl.where(is_missing, arrays.bitmask_rows, source), -1)
        mask_row = tl.max(source)
        while mask_row >= 0:
            forbidden |= forbidden_words(
                arrays.bitmask + mask_row * geometry.mask_row_stride, geometry.word_stride,
                tl.where(mask_row < arrays.bitmask_rows, geometry.words, 0),
                geometry.vocab_offset + 32 * first_word, 0,
                tl.full([], 32 * MERGE_BLOCK, tl.int32), MERGE_BLOCK, False,
            )  # fmt: skip
            own_row = row
            mask_row = tl.max(tl.where(source < mask_row, source, -1))
        first += MERGE_BLOCK
    word = first_word + tl.arange(0, MERGE_BLOCK)
    merged = pointer(call.merged.bitmask, tl.int32) + row * call.merged.words + word
    tl.store(merged, ~forbidden, mask=word < tl.where(own_row >= 0, call.merged.words, 0))
    tl.store(pointer(call.merged.mask_rows, tl.int64) + row, own_row)
