"""The CPU sampler's passes over a row, and its selection among the tokens that they gather."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from maskops.backends.cpu_numba.bitmask import (
    ALL,
    SCAN_COLUMNS,
    Mask,
    function,
    inlined,
    scan,
    word_at,
)
from maskops.backends.cpu_numba.vectors import (
    add_lanes,
    count_bits,
    gather_lanes,
    has_nan,
    lane_at,
    lane_weights,
    lanes_ahead,
    lanewise_max,
    largest_lane,
    load_lanes,
    load_nothing,
    lowest_bit,
    prefetch_lanes,
    size_of,
    sum_lanes,
)

GROUP = 256
UNLIMITED = 2**62


class Row(NamedTuple):
    fill: Any
    """-inf, as an integer whose type tells the logits' own."""
    address: int
    stride: int
    columns: int
    mask: Mask
    is_free: bool


class Bound(NamedTuple):
    """A place in the order of tokens, which is by logit downward and then by column upward."""

    value: float
    column: int


class Scratch(NamedTuple):
    """Arrays with an entry for each group, and then a list of tokens as three arrays."""

    tops: Any
    masses: Any
    values: Any
    columns: Any
    weights: Any


@inlined
def new_scratch(columns: int) -> Scratch:
    """One block, which malloc keeps between calls. Only pages that a list reaches are touched."""
    groups = -(-columns // GROUP)
    block = np.empty(2 * groups + 3 * columns)
    summaries, lists = block[: 2 * groups].reshape(2, -1), block[2 * groups :].reshape(3, -1)
    return Scratch(summaries[0], summaries[1], lists[0], lists[1].view(np.int32), lists[2])


@inlined
def _allowed(row: Row, column: int) -> int:
    bits = ALL if row.is_free else word_at(row.mask, column)
    return bits if column + 32 <= row.columns else bits & ((1 << (row.columns - column)) - 1)


@inlined
def _lanes(row: Row, column: int, allowed: int) -> Any:
    if row.stride == size_of(row.fill) and column + 32 <= row.columns:
        return load_lanes(row.address + column * row.stride, allowed, row.fill)
    return gather_lanes(row.address + column * row.stride, row.stride, allowed, row.fill)


@inlined
def logit_at(row: Row, column: int) -> float:
    return lane_at(gather_lanes(row.address + column * row.stride, 0, 1, row.fill), 0)


@inlined
def _ahead(lanes: Any, column: int, bound: Bound) -> int:
    return lanes_ahead(lanes, bound.value, (1 << min(max(bound.column - column, 0), 32)) - 1)


@inlined
def is_ahead(value: float, column: int, bound: Bound) -> bool:
    return (value > bound.value) | ((value == bound.value) & (column < bound.column))


@inlined
def _is_dense(row: Row, first: int) -> bool:
    """Whether the group from this column can be read in whole vectors, with no checks."""
    return row.stride == size_of(row.fill) and first + GROUP <= row.columns


@inlined
def _group_top(row: Row, first: int, words: int) -> float:
    """`words` has a bit for each of the group's words that may allow a token."""
    size, best, is_nan = size_of(row.fill), load_nothing(row.fill), False
    if words == 255 and _is_dense(row, first):
        for column in range(first, first + GROUP, 32):
            allowed = ALL if row.is_free else word_at(row.mask, column)
            lanes = load_lanes(row.address + column * size, allowed, row.fill)
            prefetch_lanes(row.address + column * size, row.fill)
            best, is_nan = lanewise_max(best, lanes), is_nan | has_nan(lanes)
        words = 0
    while words:
        column = first + 32 * lowest_bit(words)
        lanes = _lanes(row, column, _allowed(row, column))
        best, is_nan = lanewise_max(best, lanes), is_nan | has_nan(lanes)
        words &= words - 1
    return math.nan if is_nan else largest_lane(best)


@function
def summarise(row: Row, tops: Any) -> tuple[float, int]:
    """Fills in each group's top. Gives the row's, or NaN if it has one, and the logits read."""
    top, read = -math.inf, 0
    tops[:] = -math.inf
    for first in range(0, row.columns, SCAN_COLUMNS):
        busy = ALL if row.is_free else scan(row.mask, first, 0)
        if first + SCAN_COLUMNS > row.columns:
            busy &= (1 << ((row.columns - first + 31) >> 5)) - 1
        read += 32 * count_bits(busy)
        while busy:
            group = lowest_bit(busy) >> 3
            value = _group_top(row, first + group * GROUP, busy >> 8 * group & 255)
            if math.isnan(value):
                return value, read
            tops[first // GROUP + group], top = value, max(top, value)
            busy &= ~(255 << 8 * group)
    return top, read


@inlined
def _group_mass(row: Row, first: int, top: float, scale: float, bound: Bound) -> float:
    sums = lane_weights(load_nothing(row.fill), top, scale)
    if bound.value == -math.inf and _is_dense(row, first):
        for column in range(first, first + GROUP, 32):
            allowed = ALL if row.is_free else word_at(row.mask, column)
            if allowed:
                lanes = load_lanes(row.address + column * row.stride, allowed, row.fill)
                sums = add_lanes(sums, lane_weights(lanes, top, scale))
        return sum_lanes(sums)
    for column in range(first, min(first + GROUP, row.columns), 32):
        wanted = _allowed(row, column)
        if wanted:
            wanted &= _ahead(_lanes(row, column, wanted), column, bound)
        if wanted:
            sums = add_lanes(sums, lane_weights(_lanes(row, column, wanted), top, scale))
    return sum_lanes(sums)


@function
def weigh_ahead(row: Row, scratch: Scratch, top: float, scale: float, bound: Bound) -> float:
    """Fills in each group's weight of the tokens ahead of the bound, and gives their total."""
    total = 0.0
    for group in range(len(scratch.tops)):
        mass = 0.0
        if is_ahead(scratch.tops[group], group * GROUP, bound):
            mass = _group_mass(row, group * GROUP, top, scale, bound)
        scratch.masses[group] = mass
        total += mass
    return total


@function
def collect(row: Row, scratch: Scratch, bound: Bound, first_group: int, stop_group: int) -> int:
    """Lists these groups' tokens that are ahead of the bound, and gives their count."""
    values, columns, count = scratch.values, scratch.columns, 0
    for group in range(first_group, stop_group):
        if not is_ahead(scratch.tops[group], group * GROUP, bound):
            continue
        for first in range(group * GROUP, min((group + 1) * GROUP, row.columns), 32):
            allowed = _allowed(row, first)
            if allowed:
                lanes = _lanes(row, first, allowed)
                wanted = _ahead(lanes, first, bound)
                while wanted:
                    place = lowest_bit(wanted)
                    values[count], columns[count] = lane_at(lanes, place), first + place
                    count += 1
                    wanted &= wanted - 1
    return count


@function
def select(scratch: Scratch, start: int, stop: int, k: int, budget: float) -> int:
    """Moves to the front, in any order, the first k tokens of this part of the list that have less
    than `budget` of weight before them. Gives where they end."""
    values, columns, weights = scratch.values, scratch.columns, scratch.weights
    end, random, is_weighed = start + k, 1, budget < math.inf
    while start < stop and start < end and budget > 0 and (is_weighed or end < stop):
        random = (random * 1_103_515_245 + 12_345) & 0x7FFF_FFFF
        pivot = start + (random * (stop - start) >> 31)
        bound, split = Bound(values[pivot], columns[pivot] + 1), start
        for at in range(start, stop):  # With no branch, which would be mispredicted half the time.
            value, column = values[at], columns[at]
            values[at], columns[at] = values[split], columns[split]
            values[split], columns[split] = value, column
            if is_weighed:
                weights[at], weights[split] = weights[split], weights[at]
            pivot = split if column == bound.column - 1 else pivot
            split += is_ahead(value, column, bound)
        last = split - 1
        values[pivot], values[last] = values[last], values[pivot]
        columns[pivot], columns[last] = columns[last], columns[pivot]
        before = 0.0
        if is_weighed:
            weights[pivot], weights[last] = weights[last], weights[pivot]
            for at in range(start, last):
                before += weights[at]
        if last < end and before < budget:
            start, budget = split, budget - (before + weights[last] if is_weighed else 0.0)
        else:
            stop = last
    return stop if budget == math.inf and stop <= end else start


@function
def list_best(row: Row, scratch: Scratch, floor: Bound, k: int) -> int:
    """Lists, in any order, the k best tokens ahead of `floor`, and gives how many exist."""
    tops, groups = scratch.tops, 0
    if k <= len(tops):  # The k best tokens lie in the k best groups.
        for group in range(len(tops)):
            scratch.values[groups], scratch.columns[groups] = tops[group], group
            groups += is_ahead(tops[group], group * GROUP, floor)
    if groups > k:
        select(scratch, 0, groups, k, math.inf)
        last = Bound(math.inf, 0)
        for at in range(k):
            if not is_ahead(scratch.values[at], scratch.columns[at] * GROUP, last):
                last = Bound(scratch.values[at], (scratch.columns[at] + 1) * GROUP)
        floor = last
    return select(scratch, 0, collect(row, scratch, floor, 0, len(tops)), k, math.inf)


@function
def sort_list(scratch: Scratch, count: int) -> None:
    """Splits every part at its middle, until the parts are single tokens."""
    half = 1
    while 2 * half < count:
        half *= 2
    while half:
        for start in range(0, count, 2 * half):
            select(scratch, start, min(start + 2 * half, count), half, math.inf)
        half //= 2
