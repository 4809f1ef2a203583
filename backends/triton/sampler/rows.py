"""A row's candidates, summaries and settings, as the sampler's kernels read them."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from maskops.backends.arguments import MaskArguments, Results, Settings
from maskops.backends.triton.addressing import Record, Value, clamp_to, pointer, read_index
from maskops.contract import sampling

GROUP = tl.constexpr(256)
GROUP_LANES = tl.constexpr(8)
"""The threads that share a group. Each takes 32 tokens, and together they read whole lines."""

GROUP_BLOCK = tl.constexpr(1024)
"""How many groups' summaries a program handles at once."""

SMALL_K = tl.constexpr(256)
"""Up to this k, the k best tokens are sorted, and no softmax mass is needed to draw among them."""

INFINITY = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
MAX_TEMPERATURE = tl.constexpr(sampling.MAX_TEMPERATURE)
UNLIMITED = tl.constexpr(2**31 - 1)


class Scratch(NamedTuple):
    summaries: int
    """For each row: every group's top logit, then their masses, then those at temperature 1."""
    workspace: int
    """A `Workspace` for each row."""
    groups: int
    """A multiple of 4, which may count empty groups past the row's end."""
    capacity: int
    """How many tokens a workspace can sort; a multiple of 4."""


class SampleArguments(NamedTuple):
    mask: MaskArguments
    """With no `rows`, and with words side by side that start at column 0."""
    settings: Settings
    results: Results
    scratch: Scratch


class Row(NamedTuple):
    start: Value
    stride: Value
    columns: Value
    has_whole_packs: Value
    """Whether aligned 16-byte loads can read the row."""
    mask: Value
    words: Value
    free_bits: Value
    """All ones for a row with no mask."""
    groups: Value
    tops: Value
    masses: Value
    """A group's mass is the sum of its tokens' weights, with its own top weighing 1."""
    untempered_masses: Value


class Rule(NamedTuple):
    """A row's settings, with any value out of range turned off."""

    scale: Value
    """Turns a difference of logits into one of base-2 log weights; 0 for greedy."""
    top_k: Value
    top_p: Value
    min_p_gap: Value
    """How far from the top logit, as a negative number, min-p cuts."""
    top_p_after_top_k: Value
    top_p_after_min_p: Value


class Bound(NamedTuple):
    """A place in the order of tokens, which is by logit downward and then by column upward."""

    value: Value
    column: Value


@triton.jit
def is_ahead(values: Value, columns: Value, bound: Record) -> Value:
    return (values > bound.value) | ((values == bound.value) & (columns < bound.column))


@triton.jit
def larger(left: Value, right: Value) -> Value:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def weights_of(values: Value, top: Value, scale: Value) -> Value:
    return tl.exp2(((values - top) * scale).to(tl.float32))


@triton.jit
def open_row(call: Record, number: Value, DTYPE: tl.constexpr) -> Record:
    ITEMSIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    WIDE: tl.constexpr = tl.float64 if ITEMSIZE == 8 else tl.float32
    PACK: tl.constexpr = 16 // ITEMSIZE
    arrays, geometry, groups = call.mask.arrays, call.mask.geometry, call.scratch.groups
    mask_row = tl.full([], -1, tl.int64)
    if arrays.entries != 0:
        mask_row = read_index(call.mask.mask_rows, call.mask.listed, number, number)
    first_word = geometry.vocab_offset.to(tl.int64) >> 5
    has_mask = (mask_row >= 0) & (mask_row < arrays.bitmask_rows)
    start = arrays.logits + number * geometry.row_stride
    is_dense = (geometry.column_stride == ITEMSIZE) & (start & 15 == 0)
    tops = call.scratch.summaries + number * groups * (WIDE.primitive_bitwidth // 8 + 8)
    tops = tl.multiple_of(tops.to(tl.pointer_type(WIDE)), 16)
    groups = groups.to(tl.int32) // 4 * 4  # Shows the compiler that it may load four at once.
    masses = (tops + groups).to(tl.int64).to(tl.pointer_type(tl.float32))
    masses = tl.multiple_of(masses, 16)
    return Row(
        start,
        geometry.column_stride.to(tl.int64),
        geometry.columns.to(tl.int32),
        is_dense & ((geometry.columns + PACK - 1) & -PACK <= geometry.width),
        pointer(arrays.bitmask + mask_row * geometry.mask_row_stride, tl.int32) + first_word,
        tl.where(has_mask, clamp_to(geometry.words - first_word, 2**26), 0),
        tl.where(mask_row == -1, -1, 0),
        groups,
        tops,
        masses,
        masses + groups,
    )


@triton.jit
def integer_setting(vector: Record, number: Value) -> Value:
    """Without branches, so that all of a row's settings load at once."""
    address = vector.address + number * vector.stride
    wide = tl.load(pointer(address, tl.int64), mask=vector.itemsize == 8, other=address)
    narrow = tl.load(pointer(address, tl.int32), mask=vector.itemsize == 4, other=0)
    return tl.where(vector.itemsize == 4, narrow.to(tl.int64), wide)


@triton.jit
def _real_setting(vector: Record, number: Value) -> Value:
    address = vector.address + number * vector.stride
    shared = address.to(tl.float64, bitcast=True).to(tl.float32)
    return tl.load(pointer(address, tl.float32), mask=vector.itemsize != 0, other=shared)


@triton.jit
def read_rule(settings: Record, number: Value, columns: Value) -> Record:
    temperature = _real_setting(settings.temperature, number)
    top_k = integer_setting(settings.top_k, number)
    top_p, min_p = _real_setting(settings.top_p, number), _real_setting(settings.min_p, number)
    clamped = tl.minimum(tl.maximum(temperature, 1 / MAX_TEMPERATURE), MAX_TEMPERATURE)
    has_min_p = (min_p > 0) & (min_p <= 1)
    return Rule(
        tl.where(temperature > 0, 1 / clamped * LOG2_E, 0.0),
        tl.where((top_k > 0) & (top_k < columns), top_k.to(tl.int32), UNLIMITED),
        tl.where((top_p >= 0) & (top_p < 1), top_p, 1.0),
        tl.where(has_min_p, clamped * tl.log(tl.where(has_min_p, min_p, 1.0)), -INFINITY),
        settings.top_p_after_top_k != 0,
        settings.top_p_after_min_p != 0,
    )


@triton.jit
def min_p_floor(top: Value, gap: Value) -> Record:
    """The bound that min-p's tokens are ahead of; for a gap of -inf, every candidate."""
    value = top + gap
    is_included = (value > -INFINITY) & (value - top >= gap)  # The sum may have rounded down.
    return Bound(value, tl.where(is_included, UNLIMITED, 0))


@triton.jit
def _widen(bits: Value, DTYPE: tl.constexpr) -> Value:
    if tl.bfloat16 == DTYPE:
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(DTYPE, bitcast=True).to(tl.float64 if tl.float64 == DTYPE else tl.float32)
    return values


@triton.jit
def load_logits(row: Record, columns: Value, wanted: Value, DTYPE: tl.constexpr) -> Value:
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth
    BITS: tl.constexpr = tl.int16 if SIZE == 16 else (tl.int32 if SIZE == 32 else tl.int64)
    return _widen(tl.load(pointer(row.start + columns * row.stride, BITS), mask=wanted), DTYPE)


@triton.jit
def load_words(row: Record, words: Value) -> Value:
    return tl.load(row.mask + words, mask=words < row.words, other=0) | row.free_bits


@triton.jit
def load_group(row: Record, group: Value, DTYPE: tl.constexpr) -> Value:
    """One group's logits, with -inf for those that are not allowed, and their columns."""
    columns = group * GROUP + tl.arange(0, GROUP)
    values = load_logits(row, columns, columns < row.columns, DTYPE)
    is_allowed = (load_words(row, columns >> 5) >> (columns & 31) & 1 != 0) & (
        columns < row.columns
    )
    return tl.where(is_allowed, values, -INFINITY), columns


@triton.jit
def lane_columns(groups: Value, DTYPE: tl.constexpr) -> Value:
    """The first column of each thread, given its group."""
    lanes = tl.arange(0, groups.shape[0]) % GROUP_LANES
    return groups * GROUP + lanes * (128 // DTYPE.primitive_bitwidth)


@triton.jit
def _load_part(row: Record, first: Value, wanted: Value, part: Value, SIZE: tl.constexpr) -> Value:
    """One integer of each pack, from loads of single logits."""
    if SIZE == 16:
        address = row.start + (first + 2 * part) * row.stride
        low = tl.load(pointer(address, tl.uint16), mask=wanted >> 2 * part & 1 != 0)
        high = tl.load(pointer(address + row.stride, tl.uint16), mask=wanted >> 2 * part & 2 != 0)
        bits = low.to(tl.int32) | high.to(tl.int32) << 16
    else:
        address = pointer(
            row.start + (first + part) * row.stride, tl.int64 if SIZE == 64 else tl.int32
        )
        bits = tl.load(address, mask=wanted >> part & 1 != 0)
    return bits


@triton.jit
def _by_pack(lanes: Value, step: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """Each thread's value plus a step for each of its 16-byte packs, as one column of every
    thread's first pack, then every thread's second, and so on. With three axes, releases of Triton
    would spread them differently."""
    packs = lanes[None, :] + tl.arange(0, DTYPE.primitive_bitwidth // 4)[:, None] * step
    return tl.reshape(packs, [packs.numel, 1])


@triton.jit
def fetch_groups(
    row: Record,
    groups: Value,
    DTYPE: tl.constexpr,
    SKIPS: tl.constexpr,
    WHOLE: tl.constexpr = False,
) -> Value:
    """Starts to load each thread's group, for `group_values`: each pack's allowed bits and logits.

    With SKIPS a pack that allows nothing is not read. Without, the load need not wait for the mask.
    WHOLE promises that every token is allowed, and that the row has whole packs.
    """
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth
    PART: tl.constexpr = tl.int64 if SIZE == 64 else tl.int32
    PARTS: tl.constexpr = 128 // PART.primitive_bitwidth
    PACK: tl.constexpr = 128 // SIZE
    STEP: tl.constexpr = GROUP_LANES * PACK
    lanes, parts = lane_columns(groups, DTYPE), tl.arange(0, PARTS)[None, :]
    first = _by_pack(lanes, STEP, DTYPE)
    # With constant steps from one address for each thread, the loads need no arithmetic.
    steps = _by_pack(tl.zeros_like(lanes), STEP, DTYPE)
    own = _by_pack(lanes, 0, DTYPE)
    allowed = tl.full(first.shape, -1, tl.int32)
    wanted = allowed
    if not WHOLE:
        words = tl.load(row.mask + (own >> 5) + (steps >> 5), mask=first >> 5 < row.words, other=0)
        in_row = (1 << clamp_to(row.columns - first, PACK)) - 1
        allowed = (words | row.free_bits) >> (first & 31) & in_row
        wanted = allowed if SKIPS else in_row
    if WHOLE or row.has_whole_packs:
        start = tl.multiple_of(row.start.to(tl.pointer_type(PART)), 16)
        address = start + own // PACK * PARTS + (steps // PACK * PARTS + parts)
        bits = tl.load(address, mask=wanted != 0)
    else:  # A part at a time, so that threads hold the same tokens and sum in the same order.
        bits = tl.zeros([first.shape[0], PARTS], PART)
        if SKIPS:
            for part in tl.static_range(PARTS):
                bits = tl.where(parts == part, _load_part(row, first, wanted, part, SIZE), bits)
        else:  # A loop needs far fewer registers.
            part = 0
            while part < PARTS:
                bits = tl.where(parts == part, _load_part(row, first, wanted, part, SIZE), bits)
                part += 1
    return allowed, bits


@triton.jit
def group_values(groups: Value, fetched: Record, DTYPE: tl.constexpr) -> Value:
    """As `load_group`, but with the first column of each pack. The axes are pack, thread, and place
    in a pack."""
    PACK: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    first = _by_pack(lane_columns(groups, DTYPE), GROUP_LANES * PACK, DTYPE)
    allowed, bits = fetched[0], fetched[1]
    if tl.bfloat16 == DTYPE:
        values = tl.join(bits << 16, bits & -0x1_0000).to(tl.float32, bitcast=True)
    elif PACK == 8:
        values = _widen(tl.join(bits, bits >> 16).to(tl.int16), DTYPE)
    else:
        values = _widen(bits, DTYPE)
    values = tl.reshape(values, [first.shape[0], PACK])
    values = tl.where(allowed & (1 << tl.arange(0, PACK)[None, :]) != 0, values, -INFINITY)
    return (
        tl.reshape(values, [32 // PACK, groups.shape[0], PACK]),
        tl.reshape(first, [32 // PACK, groups.shape[0], 1]),
    )


@triton.jit
def as_ordered(bits: Value) -> Value:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    MAGNITUDE: tl.constexpr = 2 ** (bits.dtype.primitive_bitwidth - 1) - 1
    return tl.where(bits < 0, bits ^ MAGNITUDE, bits)


@triton.jit
def as_bits(values: Value) -> Value:
    return values.to(tl.int64 if values.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def highest(values: Value) -> Value:
    """The maximum, or NaN if there is one. A warp reduces integers in a single instruction."""
    keys = as_ordered(as_bits(tl.where(values == values, values, float("nan"))))
    return as_ordered(tl.max(keys)).to(values.dtype, bitcast=True)


@triton.jit
def by_group(lanes: Value) -> Value:
    """A value for each thread, as a row for each group."""
    return tl.reshape(lanes, [lanes.shape[0] // GROUP_LANES, GROUP_LANES])


@triton.jit
def by_lane(groups: Value) -> Value:
    """A value for each group, repeated for each of its threads."""
    lanes = tl.broadcast_to(groups[:, None], [groups.shape[0], GROUP_LANES])
    return tl.reshape(lanes, [lanes.numel])


@triton.jit
def load_tops(row: Record, first: Value) -> Value:
    groups = first + tl.arange(0, GROUP_BLOCK)
    return tl.load(row.tops + groups, mask=groups < row.groups, other=-INFINITY), groups


@triton.jit
def group_weights(
    row: Record, masses: Value, first: Value, top: Value, scale: Value, bound: Record
) -> Value:
    """A block of groups' masses with the row's top weighing 1; 0 unless ahead of the bound."""
    tops, groups = load_tops(row, first)
    weights = tl.load(masses + groups, mask=groups < row.groups, other=0.0)
    is_in = is_ahead(tops, groups * GROUP, bound)
    return tl.where(is_in, weights * weights_of(tops, top, scale), 0.0), is_in


@triton.jit
def weigh_groups(row: Record, masses: Value, top: Value, scale: Value, bound: Record) -> Value:
    """How many groups have a token ahead of the bound, and their whole weight."""
    count, total, first = 0, 0.0, 0
    while first < row.groups:
        weights, is_in = group_weights(row, masses, first, top, scale, bound)
        count, total = count + tl.sum(is_in.to(tl.int32)), total + tl.sum(weights)
        first += GROUP_BLOCK
    return count, total


@triton.jit
def folded_tops(row: Record) -> Value:
    """A block of tops, each of one group or, in a very wide row, of several."""
    tops, first = load_tops(row, 0)[0], tl.full([], GROUP_BLOCK, tl.int32)
    while first < row.groups:
        tops = larger(tops, load_tops(row, first)[0])
        first += GROUP_BLOCK
    return tops


@triton.jit
def find_top(row: Record) -> Value:
    """The row's highest candidate; NaN if any is, and -inf if there is none."""
    return highest(folded_tops(row))


@triton.jit
def first_column(row: Record, top: Value, DTYPE: tl.constexpr) -> Value:
    group, first = tl.full([], UNLIMITED, tl.int32), 0
    while group == UNLIMITED:
        tops, groups = load_tops(row, first)
        group = tl.min(tl.where(tops == top, groups, UNLIMITED))
        first += GROUP_BLOCK
    values, columns = load_group(row, group, DTYPE)
    return tl.min(tl.where(values == top, columns, UNLIMITED))
