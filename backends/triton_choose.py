"""The Triton kernels that choose a token, reading only the packs that hold an allowed one.

`summarise_segments` reduces each segment of a row to its top logit and its softmax mass.
`pick_tokens` then takes the Gumbel-max over the segments, and again inside the winner. That is the
same draw as over all the tokens, for a small share of the random numbers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from maskops import draws
from maskops.backends.triton_rows import (
    Value,
    bits_between,
    busy_steps,
    clamp_to,
    forbidden_words,
    grid_entry,
    pack_bits,
    pointer,
    read_index,
)

INFINITY = tl.constexpr(float("inf"))
HOTTEST = tl.constexpr(draws.HOTTEST)
NOWHERE = tl.constexpr(2**30 - 1)

# Fixed, and counted from column 0, so that no tile and no address changes a seeded draw.
SEGMENT_WORDS = tl.constexpr(32)
SEGMENT = tl.constexpr(32 * SEGMENT_WORDS.value)


@triton.jit
def merge_masks(
    logits: Value, bitmask: Value, entries: Value, logits_rows: Value, bitmask_rows: Value,
    rows: Value, rows_stride: Value, rows_itemsize: Value,
    mask_rows: Value, mask_rows_stride: Value, mask_rows_itemsize: Value,
    row_stride: Value, column_stride: Value, columns: Value,
    mask_row_stride: Value, word_stride: Value, words: Value, vocab_offset: Value,
    merged: Value, merged_rows: Value, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Gives each logits row the AND of the masks that the indices name for it, or mask row -1."""
    row = grid_entry()
    if row >= logits_rows:
        return
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    allowed = tl.full([BLOCK], -1, tl.int32)
    own_row = tl.full([], -1, tl.int64)
    first = tl.full([], 0, tl.int64)
    while first < entries:
        entry = tl.minimum(first + tl.arange(0, BLOCK), entries - 1)
        target = read_index(rows, rows_stride, rows_itemsize, entry, entry)
        source = read_index(mask_rows, mask_rows_stride, mask_rows_itemsize, entry, target)
        source = tl.where((target == row) & (source < bitmask_rows), source, -1)
        mask_row = tl.max(source)
        while mask_row >= 0:
            address = bitmask + mask_row * mask_row_stride + index * word_stride
            allowed &= tl.load(pointer(address, tl.int32), mask=index < words, other=0)
            own_row = row
            mask_row = tl.max(tl.where(source < mask_row, source, -1))
        first += BLOCK
    is_kept = index < tl.where(own_row >= 0, words, 0)
    tl.store(pointer(merged + 4 * (row * words + index), tl.int32), allowed, mask=is_kept)
    tl.store(pointer(merged_rows + 8 * row, tl.int64), own_row)


@triton.jit
def _candidates(
    bitmask: Value, mask_row: Value, bitmask_rows: Value, mask_row_stride: Value,
    word_stride: Value, words: Value, vocab_offset: Value, columns: Value, width: Value,
    column: Value, WORDS: tl.constexpr, REGULAR: tl.constexpr,
) -> Value:  # fmt: skip
    """Bit p is set where column + p is in the row and may be chosen."""
    has_mask = (mask_row >= 0) & (mask_row < bitmask_rows)
    governed = tl.where(has_mask, clamp_to(columns - column, 32 * WORDS), 0)
    forbidden = forbidden_words(
        bitmask + mask_row * mask_row_stride, word_stride, tl.where(has_mask, words, 0),
        vocab_offset + column, 0, governed, WORDS, REGULAR,
    )  # fmt: skip
    candidates = ~forbidden
    if column + 32 * WORDS > width:
        candidates &= bits_between(0, clamp_to(width - column, 32 * WORDS), WORDS)
    return candidates


@triton.jit
def _scale(temperatures: Value, temperature_bits: Value, row: Value) -> Value:
    """The reciprocal of the row's temperature, or 0 for greedy."""
    temperature = temperature_bits.to(tl.int32).to(tl.float32, bitcast=True)
    if temperatures != 0:
        temperature = tl.load(pointer(temperatures + 4 * row, tl.float32))
    clamped = tl.minimum(tl.maximum(temperature, 1 / HOTTEST), HOTTEST)
    return tl.where(temperature > 0, 1 / clamped, 0.0)


@triton.jit
def _widen(bits: Value, DTYPE: tl.constexpr) -> Value:
    if tl.bfloat16 == DTYPE:
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(DTYPE, bitcast=True).to(tl.float64 if tl.float64 == DTYPE else tl.float32)
    return values


@triton.jit
def _larger(left: Value, right: Value) -> Value:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _top_and_mass(values: Value, scale: Value) -> Value:
    top = tl.reduce(values, None, _larger)
    mass = tl.full([], 1, tl.float32)
    if (scale > 0) & (tl.abs(top) < INFINITY):
        mass = tl.sum(tl.exp2(((values - top) * (scale * 1.4426950408889634)).to(tl.float32)))
    return top, mass


@triton.jit
def summarise_segments(
    logits: Value, bitmask: Value, entries: Value, logits_rows: Value, bitmask_rows: Value,
    rows: Value, rows_stride: Value, rows_itemsize: Value,
    mask_rows: Value, mask_rows_stride: Value, mask_rows_itemsize: Value,
    row_stride: Value, column_stride: Value, columns: Value,
    mask_row_stride: Value, word_stride: Value, words: Value, vocab_offset: Value,
    width: Value, summaries: Value, segments: Value, temperatures: Value, temperature_bits: Value,
    DTYPE: tl.constexpr, BITS: tl.constexpr, STEPS: tl.constexpr,
    DENSE: tl.constexpr, WHOLE_PACKS: tl.constexpr, REGULAR: tl.constexpr,
) -> None:  # fmt: skip
    """A segment with no candidate gets mass 0. WHOLE_PACKS: each row is aligned 16-byte packs."""
    ITEMSIZE: tl.constexpr = BITS.primitive_bitwidth // 8
    WIDE: tl.constexpr = tl.float64 if ITEMSIZE == 8 else tl.float32
    PACK: tl.constexpr = 16 // ITEMSIZE

    row = grid_entry()
    if row >= logits_rows:
        return
    mask_row = read_index(mask_rows, mask_rows_stride, mask_rows_itemsize, row, row)
    column = tl.program_id(0).to(tl.int64) * (STEPS * SEGMENT)
    candidates = _candidates(
        bitmask, mask_row, bitmask_rows, mask_row_stride, word_stride, words, vocab_offset,
        columns, width, column, STEPS * SEGMENT_WORDS, REGULAR,
    )  # fmt: skip
    scale = _scale(temperatures, temperature_bits, row)
    run = (logits + row * row_stride + column * column_stride).to(tl.pointer_type(BITS))
    if WHOLE_PACKS:
        run = tl.multiple_of(run, 16)
    stride = 1 if DENSE else column_stride // ITEMSIZE
    steps, place = tl.arange(0, STEPS), tl.arange(0, PACK)[None, :]
    tops, masses = tl.zeros([STEPS], WIDE), tl.zeros([STEPS], WIDE)
    busy = busy_steps(candidates, STEPS)
    step = 0
    while busy != 0:
        if busy & 1:
            by_step = tl.reshape(candidates, [STEPS, SEGMENT_WORDS])
            pack = tl.arange(0, SEGMENT // PACK)
            bits = pack_bits(tl.sum(tl.where(steps[:, None] == step, by_step, 0), 0), pack, PACK)
            is_candidate = bits & (1 << place) != 0
            address = run + step * SEGMENT * stride + (pack[:, None] * PACK + place) * stride
            raw = tl.load(address, mask=bits != 0 if WHOLE_PACKS else is_candidate)
            values = tl.where(is_candidate, _widen(raw, DTYPE), -INFINITY)
            top, mass = _top_and_mass(values, scale)
            tops, masses = tl.where(steps == step, top, tops), tl.where(steps == step, mass, masses)
        busy >>= 1
        step += 1
    summary = pointer(summaries, WIDE) + 2 * row * segments + tl.program_id(0) * STEPS + steps
    tl.store(summary, tops)
    tl.store(summary + segments, masses)


@triton.jit
def _gumbel(seed: Value, row: Value, index: Value, LEVEL: tl.constexpr) -> Value:
    zero = tl.zeros(index.shape, tl.uint32)
    low, high = zero + row.to(tl.uint32), zero + (row >> 32).to(tl.uint32)
    random, _, _, _ = tl.philox(seed, index.to(tl.uint32), low, high, zero + LEVEL)
    uniform = tl.minimum((random.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Unlikely tokens win through small uniforms, where 1 - uniform would round away their bits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _first_best(scores: Value, places: Value) -> Value:
    """The lowest place of a NaN, or else of the top score. Non-candidates have place NOWHERE."""
    is_nan = (scores != scores) & (places != NOWHERE)
    top = tl.max(tl.where((scores == scores) & (places != NOWHERE), scores, -INFINITY))
    ranks = tl.where(is_nan, places - NOWHERE, tl.where(scores == top, places, NOWHERE))
    best = tl.min(ranks)
    return tl.where(best < 0, best + NOWHERE, best)


@triton.jit
def pick_tokens(
    logits: Value, bitmask: Value, entries: Value, logits_rows: Value, bitmask_rows: Value,
    rows: Value, rows_stride: Value, rows_itemsize: Value,
    mask_rows: Value, mask_rows_stride: Value, mask_rows_itemsize: Value,
    row_stride: Value, column_stride: Value, columns: Value,
    mask_row_stride: Value, word_stride: Value, words: Value, vocab_offset: Value,
    width: Value, summaries: Value, segments: Value, temperatures: Value, temperature_bits: Value,
    seed_address: Value, seed: Value, ids: Value,
    DTYPE: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """With OVERLAPS this kernel starts as the last summaries end, and waits for them inside."""
    WIDE: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32

    row = grid_entry()
    if row >= logits_rows:
        return
    mask_row = read_index(mask_rows, mask_rows_stride, mask_rows_itemsize, row, row)
    scale = _scale(temperatures, temperature_bits, row)
    key = read_index(seed_address, 0, 8, row, seed.to(tl.int64))
    summary = pointer(summaries, WIDE) + 2 * row * segments
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()

    top = tl.full([], -INFINITY, WIDE)
    first = 0
    while (scale > 0) & (first < segments):
        index = first + tl.arange(0, BLOCK)
        tops = tl.load(summary + index, mask=index < segments, other=0)
        masses = tl.load(summary + segments + index, mask=index < segments, other=0)
        top = tl.maximum(top, tl.max(tl.where((masses > 0) & (tops == tops), tops, -INFINITY)))
        first += BLOCK
    samples = tl.abs(top) < INFINITY

    best_scores, best_places = tl.zeros([BLOCK], WIDE), tl.full([BLOCK], NOWHERE, tl.int32)
    first = 0
    while first < segments:
        index = first + tl.arange(0, BLOCK)
        scores = tl.load(summary + index, mask=index < segments, other=0)
        masses = tl.load(summary + segments + index, mask=index < segments, other=0)
        if samples:
            bonus = tl.log(tl.maximum(masses, 1).to(tl.float32)) + _gumbel(key, row, index, 0)
            scores = (scores - top) * scale + bonus
        first_nan = (scores != scores) & (best_scores == best_scores)
        wins = (masses > 0) & ((best_places == NOWHERE) | (scores > best_scores) | first_nan)
        best_scores = tl.where(wins, scores, best_scores)
        best_places = tl.where(wins, index, best_places)
        first += BLOCK
    segment = _first_best(best_scores, best_places)

    token = tl.full([], -1, tl.int64)
    if segment != NOWHERE:
        column = segment.to(tl.int64) * SEGMENT
        place = tl.arange(0, SEGMENT)
        # Not waiting for the mask saves a trip to memory.
        address = pointer(logits + row * row_stride + (column + place) * column_stride, BITS)
        values = _widen(tl.load(address, mask=column + place < width, other=0), DTYPE)
        candidates = _candidates(
            bitmask, mask_row, bitmask_rows, mask_row_stride, word_stride, words, vocab_offset,
            columns, width, column, SEGMENT_WORDS, False,
        )  # fmt: skip
        is_candidate = tl.gather(candidates, place >> 5, 0) >> (place & 31) & 1 != 0
        if samples:
            values = (values - top) * scale + _gumbel(key, row, place, 1)
        token = vocab_offset + column + _first_best(values, tl.where(is_candidate, place, NOWHERE))
    tl.store(pointer(ids + 8 * row, tl.int64), token)
