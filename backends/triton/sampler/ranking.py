"""Counts, weighs and sorts the tokens ahead of a bound, visiting only the groups that hold one."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from maskops.backends.triton.addressing import Record, Value, pointer
from maskops.backends.triton.sampler.rows import (
    GROUP,
    GROUP_BLOCK,
    GROUP_LANES,
    INFINITY,
    Bound,
    as_bits,
    by_group,
    by_lane,
    fetch_groups,
    group_values,
    is_ahead,
    lane_columns,
    load_logits,
    load_words,
    weights_of,
)

_RANKED, _RIVALS = tl.constexpr(128), tl.constexpr(32)


class Workspace(NamedTuple):
    """Pointers into a row's scratch memory, through which its threads exchange results."""

    found_values: Value
    sorted_values: Value
    found_columns: Value
    sorted_columns: Value
    listed_groups: Value
    masses_ahead: Value
    """The listed groups' masses, counting only the tokens ahead of the last bound."""
    capacity: Value


def workspace_bytes(groups: int, capacity: int, value_bytes: int) -> int:
    return 2 * capacity * (value_bytes + 4) + 8 * groups


@triton.jit
def open_workspace(scratch: Record, number: Value, row: Record) -> Record:
    WIDE: tl.constexpr = row.tops.dtype.element_ty
    capacity = scratch.capacity.to(tl.int32)
    value_bytes = capacity.to(tl.int64) * (2 * WIDE.primitive_bitwidth // 8)
    start = scratch.workspace + number * (value_bytes + 8 * (scratch.capacity + scratch.groups))
    values, columns = pointer(start, WIDE), pointer(start + value_bytes, tl.int32)
    listed = columns + capacity + capacity
    masses = tl.multiple_of((listed + row.groups).to(tl.int64).to(tl.pointer_type(tl.float32)), 16)
    return Workspace(
        values, values + capacity, columns, columns + capacity, listed, masses, capacity
    )


@triton.jit
def _list_groups(row: Record, work: Record, bound: Record, THREADS: tl.constexpr) -> Value:
    """Lists the groups with a token ahead of the bound. Gives their count, and the others' tops."""
    others = tl.full([THREADS], -INFINITY, row.tops.dtype.element_ty)
    count, first = 0, 0
    while first < row.groups:
        groups, flags = first + tl.arange(0, THREADS), tl.zeros([THREADS], tl.int32)
        for turn in tl.static_range(GROUP_BLOCK // THREADS):
            group = groups + turn * THREADS
            tops = tl.load(row.tops + group, mask=group < row.groups, other=-INFINITY)
            is_listed = is_ahead(tops, group * GROUP, bound)
            others = tl.maximum(others, tl.where(is_listed, -INFINITY, tops))
            flags |= is_listed.to(tl.int32) << turn
        own = _count_bits(flags)
        slots = count + tl.cumsum(own, 0) - own
        for turn in tl.static_range(GROUP_BLOCK // THREADS):
            tl.store(
                work.listed_groups + slots, groups + turn * THREADS, mask=flags >> turn & 1 != 0
            )
            slots += flags >> turn & 1
        count += tl.sum(own)
        first += GROUP_BLOCK
    tl.debug_barrier()
    return count, others


@triton.jit
def _listed_groups(
    row: Record, work: Record, first: Value, count: Value, THREADS: tl.constexpr
) -> Value:
    """Each thread's group; past the list's end, an empty one."""
    places = tl.arange(0, THREADS) // GROUP_LANES + first
    return tl.load(work.listed_groups + places, mask=places < count, other=row.groups)


@triton.jit
def _start_visits(
    row: Record, work: Record, listed: Value, DTYPE: tl.constexpr, THREADS: tl.constexpr
) -> Value:
    """A pass loads logits one turn ahead, and the list two, so that it never waits for memory."""
    groups = _listed_groups(row, work, 0, listed, THREADS)
    next_groups = _listed_groups(row, work, THREADS // GROUP_LANES, listed, THREADS)
    return groups, next_groups, fetch_groups(row, groups, DTYPE, False)


@triton.jit
def _thresholds(pack_columns: Value, value: Value, stop: Value) -> Value:
    """What a logit has to exceed to be above `value` or, in a pack before `stop`, equal to it.

    One comparison a logit, in place of `is_ahead`'s three, halves the time of a pass.
    """
    bits = as_bits(value)
    below = tl.where(value == 0, -(2 ** (bits.dtype.primitive_bitwidth - 1)) + 1, bits + 1)
    below = tl.where(value > 0, bits - 1, below).to(value.dtype, bitcast=True)
    return tl.where(pack_columns < stop, below, value)


@triton.jit
def _count_ties(row: Record, start: Value, bound: Record, DTYPE: tl.constexpr) -> Value:
    """How many of the 8 tokens from `start` equal the bound and are before it."""
    columns = start + tl.arange(0, 8)
    is_before = columns < tl.minimum(bound.column, row.columns)
    is_allowed = is_before & (load_words(row, columns >> 5) >> (columns & 31) & 1 != 0)
    is_tie = is_allowed & (load_logits(row, columns, is_before, DTYPE) == bound.value)
    return tl.sum(is_tie.to(tl.int32))


@triton.jit
def weigh_ahead(
    row: Record, work: Record, top: Value, scale: Value, bound: Record,
    DTYPE: tl.constexpr, THREADS: tl.constexpr, SEARCHES: tl.constexpr,
) -> Value:  # fmt: skip
    """The count and the weight of the tokens ahead of the bound.

    With SEARCHES the other two results are the last logit ahead of the bound and the first behind
    it. Without, they mean nothing, and it fills `masses_ahead` instead.
    """
    # The thresholds leave out the ties in the bound's own 8 columns, so those are counted apart.
    own_start = bound.column & -8
    ties = _count_ties(row, own_start, bound, DTYPE)
    listed, other_tops = _list_groups(row, work, bound, THREADS)
    counts, weights = tl.zeros([THREADS], tl.float32), tl.zeros([THREADS], tl.float32)
    last_ahead = tl.full([THREADS], INFINITY, top.dtype)
    first_behind = -last_ahead
    groups, next_groups, fetched = _start_visits(row, work, listed, DTYPE, THREADS)
    first = 0
    while first < listed:
        first += THREADS // GROUP_LANES
        later_groups = _listed_groups(row, work, first + THREADS // GROUP_LANES, listed, THREADS)
        next_fetched = fetch_groups(row, next_groups, DTYPE, False)
        tops = tl.load(row.tops + groups, mask=groups < row.groups, other=top)
        values, packs = group_values(groups, fetched, DTYPE)
        is_in = values > _thresholds(packs, bound.value, own_start)
        ones = tl.where(is_in, 1.0, 0.0)
        counts += tl.sum(tl.sum(ones, 2), 0)
        masses = tl.sum(tl.sum(ones * weights_of(values, tops[None, :, None], scale), 2), 0)
        weights += masses * weights_of(tops, top, scale)
        if SEARCHES:
            least = tl.min(tl.min(tl.where(is_in, values, INFINITY), 2), 0)
            most = tl.max(tl.max(tl.where(is_in, -INFINITY, values), 2), 0)
            last_ahead, first_behind = tl.minimum(last_ahead, least), tl.maximum(first_behind, most)
        else:
            has_ties = lane_columns(groups, DTYPE) == own_start & -GROUP
            masses += tl.where(
                has_ties & (ties > 0), ties * weights_of(bound.value, tops, scale), 0.0
            )
            # Every thread of a group stores its sum, which saves moving it between warps.
            masses = by_lane(tl.sum(by_group(masses), 1))
            tl.store(work.masses_ahead + groups, masses, mask=groups < row.groups)
        groups, next_groups, fetched = next_groups, later_groups, next_fetched
    tl.debug_barrier()
    return (
        tl.sum(counts.to(tl.int32)) + ties,
        tl.sum(weights) + ties * weights_of(bound.value, top, scale),
        tl.where(ties > 0, bound.value, tl.min(last_ahead)),
        tl.maximum(tl.max(first_behind), tl.max(other_tops)),
    )


@triton.jit
def _count_bits(bits: Value) -> Value:
    bits -= bits >> 1 & 0x5555_5555
    bits = (bits & 0x3333_3333) + (bits >> 2 & 0x3333_3333)
    return (bits + (bits >> 4) & 0x0F0F_0F0F) * 0x0101_0101 >> 24


@triton.jit
def collect(
    row: Record, work: Record, low: Record, high: Record,
    DTYPE: tl.constexpr, THREADS: tl.constexpr, HAS_HIGH: tl.constexpr,
) -> Value:  # fmt: skip
    """Gathers the tokens ahead of `low` but not of `high`, and up to 7 ties just behind `low`.

    It gives their count. One over the capacity means that it gave up.
    """
    PACK: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    places = tl.arange(0, 32 // PACK)[:, None, None] * PACK + tl.arange(0, PACK)[None, None, :]
    listed = _list_groups(row, work, low, THREADS)[0]
    groups, next_groups, fetched = _start_visits(row, work, listed, DTYPE, THREADS)
    first, count = 0, 0
    while (first < listed) & (count <= work.capacity):
        first += THREADS // GROUP_LANES
        later_groups = _listed_groups(row, work, first + THREADS // GROUP_LANES, listed, THREADS)
        next_fetched = fetch_groups(row, next_groups, DTYPE, False)
        values, packs = group_values(groups, fetched, DTYPE)
        is_wanted = values > _thresholds(packs, low.value, low.column)
        if HAS_HIGH:
            is_wanted &= ~is_ahead(values, packs + places % PACK, high)
        # Few are wanted, so each thread notes its own as bits, and then stores them one by one.
        wanted = tl.sum(tl.sum(tl.where(is_wanted, 1 << places, 0), 2), 0)
        own = _count_bits(wanted)
        slots = count + tl.cumsum(own, 0) - own
        count += tl.sum(own)
        turns = tl.where(count <= work.capacity, tl.max(own), 0)
        while turns > 0:
            lowest = (wanted & -wanted).to(tl.float32).to(tl.int32, bitcast=True)
            place = (lowest >> 23 & 0xFF) - 127
            column = (
                lane_columns(groups, DTYPE) + (place & -PACK) * GROUP_LANES + (place & PACK - 1)
            )
            value = load_logits(row, column, wanted != 0, DTYPE)
            tl.store(work.found_columns + slots, column, mask=wanted != 0)
            tl.store(work.found_values + slots, value, mask=wanted != 0)
            wanted &= wanted - 1
            slots += 1
            turns -= 1
        groups, next_groups, fetched = next_groups, later_groups, next_fetched
    tl.debug_barrier()
    return count


@triton.jit
def _load_found(work: Record, places: Value, count: Value) -> Record:
    values = tl.load(work.found_values + places, mask=places < count, other=-INFINITY)
    return Bound(values, tl.load(work.found_columns + places, mask=places < count, other=0))


@triton.jit
def sort_found(work: Record, count: Value) -> None:
    """A token's place is the number of its rivals that are ahead of it."""
    first = 0
    while first < count:
        places = first + tl.arange(0, _RANKED)[None, :]
        own = _load_found(work, places, count)
        beaten, rival = tl.zeros([_RIVALS, _RANKED], tl.int32), 0
        while rival < count:
            rivals = _load_found(work, rival + tl.arange(0, _RIVALS)[:, None], count)
            beaten += is_ahead(rivals.value, rivals.column, own).to(tl.int32)
            rival += _RIVALS
        ranks = tl.sum(beaten, 0)[None, :]
        tl.store(work.sorted_values + ranks, own.value, mask=places < count)
        tl.store(work.sorted_columns + ranks, own.column, mask=places < count)
        first += _RANKED
    tl.debug_barrier()
