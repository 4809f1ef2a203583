"""The Triton masking kernel. It counts in words and packs, never in threads."""

from __future__ import annotations

import triton
import triton.language as tl

from maskops.backends.gpu import backend
from maskops.backends.triton.addressing import (
    Record,
    Value,
    busy_steps,
    clamp_to,
    forbidden_words,
    grid_entry,
    pointer,
    read_index,
)

LINE_BYTES = tl.constexpr(backend.LINE_BYTES)


@triton.jit
def _pack_bits(words: Value, pack: Value, PACK: tl.constexpr) -> Value:
    """A column with the bits of each of these packs."""
    word = tl.gather(words, pack * PACK >> 5, 0)
    return ((word >> (pack * PACK & 31)) & ((1 << PACK) - 1))[:, None]


@triton.jit
def _blend_packs(
    packs: Value, bits: Value, fill: Value, ITEMSIZE: tl.constexpr, BLENDS: tl.constexpr
) -> None:
    """A pack is a row of four int32. Its predicates are constant along it, so they vectorise."""
    WHOLE: tl.constexpr = (1 << 16 // ITEMSIZE) - 1
    part = tl.arange(0, 4)[None, :]
    fill = (fill >> (32 * (part & 1) if ITEMSIZE == 8 else 0)).to(tl.int32)
    if BLENDS:
        old = tl.load(packs + part, mask=(bits != 0) & (bits != WHOLE))
        if ITEMSIZE == 2:
            replaced = (bits * 0x8001 >> 2 * part & 0x10001) * 0xFFFF  # A bit for each half.
            new = (old & ~replaced) | (fill & replaced)
        else:
            new = tl.where(bits >> (4 * part // ITEMSIZE) & 1 != 0, fill, old)
        tl.store(packs + part, new, mask=bits != 0)
    else:
        tl.store(packs + part, fill, mask=bits == WHOLE)


@triton.jit
def _mask_ends(
    row_start: Value, columns: Value, mask: Value, word_stride: Value, words: Value,
    vocab_offset: Value, fill: Value, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """The logits before the row's first whole pack and after its last."""
    ITEMSIZE: tl.constexpr = BITS.primitive_bitwidth // 8
    PACK: tl.constexpr = 16 // ITEMSIZE
    head = (-row_start & 15) // ITEMSIZE
    tail = ((row_start + columns * ITEMSIZE) & 15) // ITEMSIZE
    if (head | tail) != 0:
        index = tl.arange(0, 2 * PACK).to(tl.int64)
        column = tl.where(index < PACK, index, columns + index - 2 * PACK)
        is_loose = (
            ((index < head) | (index >= 2 * PACK - tail)) & (column >= 0) & (column < columns)
        )
        token = vocab_offset + column
        address = pointer(mask + (token >> 5) * word_stride, tl.int32)
        word = tl.load(address, mask=is_loose & (token >> 5 < words), other=0)
        is_forbidden = is_loose & (word >> (token & 31).to(tl.int32) & 1 == 0)
        tl.store(pointer(row_start + column * ITEMSIZE, BITS), fill.to(BITS), mask=is_forbidden)


@triton.jit
def mask_logits(
    call: Record, BITS: tl.constexpr, STEP_WORDS: tl.constexpr, STEPS: tl.constexpr,
    BLENDS: tl.constexpr, ALIGNED: tl.constexpr, UNINDEXED: tl.constexpr,
) -> None:  # fmt: skip
    """A program scans `STEPS * STEP_WORDS` words at once, then visits the steps that need it."""
    ITEMSIZE: tl.constexpr = BITS.primitive_bitwidth // 8
    PACK: tl.constexpr = 16 // ITEMSIZE
    STEP_PACKS: tl.constexpr = 32 * STEP_WORDS // PACK
    LOGITS: tl.constexpr = 32 * STEP_WORDS * STEPS

    arrays, geometry = call.arrays, call.geometry
    columns, words, vocab_offset = geometry.columns, geometry.words, geometry.vocab_offset
    word_stride, fill = geometry.word_stride, geometry.fill
    entry = grid_entry()
    if entry >= arrays.entries:
        return
    row, mask_row = entry, entry
    if not UNINDEXED:
        row = read_index(call.rows, call.listed, entry, entry)
        mask_row = read_index(call.mask_rows, call.listed, entry, row)
        if (row < 0) | (row >= arrays.logits_rows) | (mask_row == -1):
            return
        words = tl.where((mask_row >= 0) & (mask_row < arrays.bitmask_rows), words, 0)
    row_start = arrays.logits + row * geometry.row_stride
    mask = arrays.bitmask + mask_row * geometry.mask_row_stride
    stride = ITEMSIZE if BLENDS or ALIGNED else geometry.column_stride
    if ALIGNED:
        column, columns = tl.program_id(0) * LOGITS, columns.to(tl.int32)
        words, vocab_offset = words.to(tl.int32), vocab_offset.to(tl.int32)
    else:
        column = tl.program_id(0).to(tl.int64) * LOGITS
        column -= tl.where(stride == ITEMSIZE, (row_start & (LINE_BYTES - 1)) // ITEMSIZE, 0)
    start, stop = clamp_to(-column, LOGITS), clamp_to(columns - column, LOGITS)
    if BLENDS and not ALIGNED:  # A pack that sticks out of the row must not be blended.
        start, stop = (start + PACK - 1) & -PACK, stop & -PACK
        if tl.program_id(0) == tl.num_programs(0) - 1:
            _mask_ends(row_start, columns, mask, word_stride, words, vocab_offset, fill, BITS)

    forbidden = forbidden_words(
        mask, word_stride, words, vocab_offset + column, start, stop, STEPS * STEP_WORDS, ALIGNED
    )
    run = row_start + column.to(tl.int64) * stride
    # The hint has to sit on the cast itself; on a helper's result it is lost.
    aligned_run = tl.multiple_of(run.to(tl.pointer_type(tl.int32)), 16)
    busy = busy_steps(forbidden, STEPS) if STEPS > 1 else 1
    step = 0
    while busy != 0:
        if busy & 1:
            pack = step * STEP_PACKS + tl.arange(0, STEP_PACKS)
            bits = _pack_bits(forbidden, pack, PACK)
            packed = bits if BLENDS else tl.where(stride == ITEMSIZE, bits, 0)
            _blend_packs(aligned_run + 4 * pack[:, None], packed, fill, ITEMSIZE, BLENDS)
            if not BLENDS:
                loose = tl.where(packed == (1 << PACK) - 1, 0, bits)
                place = tl.arange(0, PACK)[None, :]
                logit = (pack[:, None] * PACK + place).to(tl.int64) * (stride // ITEMSIZE)
                address = aligned_run.to(tl.pointer_type(BITS)) if ALIGNED else pointer(run, BITS)
                tl.store(address + logit, fill.to(BITS), mask=loose >> place & 1 != 0)
        busy >>= 1
        step += 1
