"""Finds where a count or a weight is reached in a row's order, exactly and without a sort."""

from __future__ import annotations

import triton
import triton.language as tl

from maskops.backends.triton.addressing import Record, Value
from maskops.backends.triton.sampler.ranking import collect, sort_found, weigh_ahead
from maskops.backends.triton.sampler.rows import (
    GROUP_BLOCK,
    INFINITY,
    UNLIMITED,
    Bound,
    as_bits,
    as_ordered,
    folded_tops,
    highest,
    weights_of,
)

BRACKET = tl.constexpr(256)
"""A search ends once the cut lies among this many tokens, which are then sorted."""

NO_TARGET = tl.constexpr(-1.0)


@triton.jit
def _raised_floor(row: Record, top: Value, floor: Record, k: Value) -> Record:
    """If k groups reach some logit, so do k tokens, and nothing below it is among the k best."""
    tops, low = folded_tops(row), top - INFINITY
    reach = tl.sum((tops > -INFINITY).to(tl.int32))
    if reach >= k:
        low, high, tries = -highest(tl.where(tops > -INFINITY, -tops, -INFINITY)), top, 0
        while (reach - k > k // 4 + 1) & (low < high) & (tries < 5):
            # Three guesses share one sum. Their spacing is capped, so that a ban written as a
            # huge negative logit does not use up the tries.
            spacing = tl.minimum(high / 4 - low / 4, 8 << 2 * tries)
            counts = tl.zeros([GROUP_BLOCK], tl.int32)
            for guess in tl.static_range(3):
                reaches = (tops >= high - spacing * (guess + 1)) & (tops > low)
                counts += reaches.to(tl.int32) << 10 * guess
            packed, start = tl.sum(counts), high
            is_found = k < 0
            for guess in tl.static_range(3):
                count, value = packed >> 10 * guess & 1023, start - spacing * (guess + 1)
                is_first = (count >= k) & ~is_found
                is_found |= is_first
                low, reach = tl.where(is_first, value, low), tl.where(is_first, count, reach)
                high = tl.where(is_found, high, value)
            tries += 1
    is_higher = low > floor.value
    return Bound(
        tl.where(is_higher, low, floor.value), tl.where(is_higher, UNLIMITED, floor.column)
    )


@triton.jit
def _halfway_in_bits(low: Value, high: Value) -> Value:
    """Halves the floats between the two, however far apart their magnitudes are."""
    middle = (as_ordered(as_bits(low)) >> 1) + (as_ordered(as_bits(high)) >> 1)
    return as_ordered(middle).to(low.dtype, bitcast=True)


@triton.jit
def _between(low: Record, high: Record, share: Value, halves: Value, columns: Value) -> Record:
    """A bound strictly inside the bracket, this share of the way from `high` to `low`."""
    value = high.value * (1 - share) + low.value * share
    value = tl.where(halves, _halfway_in_bits(low.value, high.value), value)
    value = tl.where(value > low.value, tl.minimum(value, high.value), high.value)
    # Where only equal logits are left, the search goes on among their columns.
    stop = tl.minimum(low.column, columns)
    column = high.column + ((stop - high.column) * tl.where(halves, 0.5, share)).to(tl.int32)
    column = tl.minimum(tl.maximum(column, high.column + 1), stop - 1)
    return Bound(value, tl.where(low.value == high.value, column, UNLIMITED))


# Searches are rare. As calls, they are compiled once each, in a third of the time.
@triton.jit(noinline=True)
def _bracket(
    row: Record, work: Record, top: Value, scale: Value, low: Record, k: Value, budget: Value,
    target: Value, DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> Value:  # fmt: skip
    """Two close bounds around the token at which k tokens or a weight of `budget` are reached,
    and the count and the weight ahead of the higher. If neither is reached, both are `low`.

    They are also equal, and the weight only an estimate, if it ends early for a `target`.
    """
    high, guess = Bound(top, tl.zeros([], tl.int32)), low
    count_high, weight_high, count_low, weight_low = 0, 0.0, tl.full([], UNLIMITED, tl.int32), 0.0
    tries = 0
    while count_low - count_high > BRACKET:
        count, weight, ahead, behind = weigh_ahead(
            row, work, top, scale, guess, DTYPE, THREADS, True
        )
        # Each bound moves on to the nearest logit that exists, so gaps cost no tries.
        if (count >= k) | (weight >= budget):
            low = Bound(ahead, tl.where(ahead == guess.value, guess.column, UNLIMITED))
            count_low, weight_low = count, weight
        elif tries == 0:
            high, count_high, count_low, weight_high = low, count, count, weight
        else:
            high = Bound(behind, tl.where(behind == guess.value, guess.column, 0))
            count_high, weight_high = count, weight

        tokens = tl.maximum(count_low - count_high, 1).to(tl.float32)
        # Counts grow about exponentially as logits fall, so interpolate their logarithms.
        by_count = tl.log2(k / (count_high + 0.5)) / tl.log2((count_low + 1.0) / (count_high + 0.5))
        by_count = tl.where(low.value == high.value, (k - count_high) / tokens, by_count)
        by_weight = (budget - weight_high) / tl.maximum(weight_low - weight_high, 1e-30)
        share = tl.minimum(by_count, by_weight)
        # Aiming a little past the cut, towards the further bound, closes the bracket from there.
        share += tl.where(share < 0.5, BRACKET / 3, -BRACKET / 3) / tokens
        share = tl.where(share > 1 / 64, tl.minimum(share, 63 / 64), 1 / 64)
        tries += 1
        guess = _between(low, high, share, (tries > 4) & (tries % 2 == 0), row.columns)

        # Weights only fall along the order, so the bracket bounds the weight of the first k.
        least = weight_high + (weight_low - weight_high) * ((k - count_high) / tokens)
        most = tl.minimum(
            weight_high + (k - count_high) * weights_of(high.value, top, scale),
            weight_low - (count_low - k) * weights_of(low.value, top, scale),
        )
        if (target != NO_TARGET) & (count_low > count_high) & ((target < least) | (most <= target)):
            high, count_high, weight_high = low, count_low, tl.where(target < least, least, most)
    return low, high, count_high, weight_high


@triton.jit
def sort_best(
    row: Record, work: Record, top: Value, k: Value, DTYPE: tl.constexpr, THREADS: tl.constexpr
) -> Value:
    """Puts the k best candidates first in the workspace, in order, and gives how many exist."""
    low = _raised_floor(row, top, Bound(top - INFINITY, tl.zeros([], tl.int32)), k)
    count, tries = tl.full([], UNLIMITED, tl.int32), 0
    while count > work.capacity:
        if tries > 0:  # Many tokens tie, or crowd into a few groups.
            low = _bracket(row, work, top, 1.0, low, k, INFINITY, NO_TARGET, DTYPE, THREADS)[0]
        count = collect(row, work, low, low, DTYPE, THREADS, False)
        tries += 1
    sort_found(work, count)
    return tl.minimum(count, k)


@triton.jit(noinline=True)
def weigh_kept(
    row: Record, work: Record, top: Value, scale: Value, floor: Record, k: Value, budget: Value,
    target: Value, DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> Value:  # fmt: skip
    """The count and the weight of the tokens that are ahead of `floor`, are among the first k, and
    have less than `budget` of weight before them.

    With no budget, a `target` asks only whether they weigh more than that. The weight may then be
    any value between the true one and the target.
    """
    low = _raised_floor(row, top, floor, k)
    low, high, count, weight = _bracket(
        row, work, top, scale, low, k, budget, target, DTYPE, THREADS
    )
    if (low.value != high.value) | (low.column != high.column):
        found = collect(row, work, low, high, DTYPE, THREADS, True)
        sort_found(work, found)
        places = tl.arange(0, BRACKET)
        values = tl.load(work.sorted_values + places, mask=places < found, other=-INFINITY)
        weights = weights_of(values, top, scale)
        is_kept = (places < found) & (count + places < k)
        is_kept &= weight + (tl.cumsum(weights, 0) - weights) < budget
        count += tl.sum(is_kept.to(tl.int32))
        weight += tl.sum(tl.where(is_kept, weights, 0.0))
    return count, weight
