"""Picks each row's token from its groups' summaries."""

from __future__ import annotations

import triton
import triton.language as tl

from maskops.backends.triton.addressing import Record, Value, grid_entry, pointer
from maskops.backends.triton.sampler.ranking import open_workspace, weigh_ahead
from maskops.backends.triton.sampler.rows import (
    GROUP,
    GROUP_BLOCK,
    INFINITY,
    SMALL_K,
    UNLIMITED,
    Bound,
    Rule,
    find_top,
    first_column,
    group_weights,
    integer_setting,
    is_ahead,
    load_group,
    load_logits,
    load_tops,
    min_p_floor,
    open_row,
    read_rule,
    weigh_groups,
    weights_of,
)
from maskops.backends.triton.sampler.search import sort_best, weigh_kept

NO_FILTER, TOP_P_ALONE, EVERY_FILTER = map(tl.constexpr, range(3))
"""What a kernel is compiled for. Without top-k, top-p keeps all its values in registers."""

QUICK_TRIES = tl.constexpr(2)
"""How many draws may miss before one pays for a pass that narrows the next."""


@triton.jit
def _mix(key: Value, counter: Value) -> Value:
    """Output number `counter` of the SplitMix64 generator that starts from `key`."""
    bits = key + (counter.to(tl.int64) + 1).to(tl.uint64) * 0x9E37_79B9_7F4A_7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58_476D_1CE4_E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D0_49BB_1331_11EB
    return bits ^ (bits >> 31)


@triton.jit
def _next_key(key: Value) -> Value:
    return _mix(key, tl.full([], -2, tl.int32))


@triton.jit
def _row_key(settings: Record, number: Value) -> Value:
    seed = _mix(integer_setting(settings.seed, number).to(tl.uint64), tl.zeros([], tl.int32))
    key = _mix(seed, integer_setting(settings.step, number))
    return _mix(key, tl.where(settings.seed.stride == 0, number, 0))


@triton.jit
def _race(weights: Value, key: Value, counters: Value) -> Value:
    """Scores whose highest falls on each entrant in proportion to its weight."""
    bits = (_mix(key, counters) >> 32).to(tl.uint32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Unlikely tokens win through small uniforms, where 1 - uniform would round away their bits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return weights / tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def _draw_ahead(
    row: Record, masses: Value, top: Value, scale: Value, bound: Record, key: Value,
    DTYPE: tl.constexpr,
) -> Value:  # fmt: skip
    """A race between the groups and one within the winner is a draw among all their tokens."""
    best_score, group, first = 0.0, 0, 0
    while first < row.groups:
        weights = group_weights(row, masses, first, top, scale, bound)[0]
        scores = _race(weights, key, tl.arange(0, GROUP_BLOCK) + first + GROUP)
        score, place = tl.max(scores, 0, return_indices=True)
        if score > best_score:
            best_score, group = score, first + place
        first += GROUP_BLOCK
    values, columns = load_group(row, group, DTYPE)
    weights = weights_of(values, tl.load(row.tops + group), scale)
    scores = _race(tl.where(is_ahead(values, columns, bound), weights, 0.0), key, columns % GROUP)
    return group * GROUP + tl.argmax(scores, 0)


@triton.jit
def _draw_sorted(
    work: Record, count: Value, top: Value, rule: Record, floor: Record, total: Value, key: Value
) -> Value:
    """Applies min-p and top-p to the sorted top-k, and draws among what is left."""
    places = tl.arange(0, SMALL_K)
    values = tl.load(work.sorted_values + places, mask=places < count, other=-INFINITY)
    columns = tl.load(work.sorted_columns + places, mask=places < count, other=0)
    weights, is_kept = weights_of(values, top, rule.scale), is_ahead(values, columns, floor)
    if rule.top_p < 1:
        if rule.top_p_after_top_k:
            total = tl.sum(tl.where(is_kept | ~rule.top_p_after_min_p, weights, 0.0))
        is_kept &= (tl.cumsum(weights, 0) - weights < rule.top_p * total) | (places == 0)
    scores = _race(tl.where(is_kept, weights, 0.0), key, places)
    return tl.max(scores.to(tl.int32, bitcast=True).to(tl.int64) << 32 | columns).to(tl.int32)


@triton.jit
def _least_top_k_weight(row: Record, top: Value, rule: Record, floor: Record) -> Value:
    """The k best tokens weigh at least as much as k of the groups' tops do on average."""
    total, first = 0.0, 0
    while first < row.groups:
        tops, groups = load_tops(row, first)
        is_in = is_ahead(tops, groups * GROUP, floor)
        total += tl.sum(tl.where(is_in, weights_of(tops, top, rule.scale), 0.0))
        first += GROUP_BLOCK
    return total * tl.minimum(rule.top_k / row.groups, 1.0)


@triton.jit
def _sums(a: Value, b: Value, c: Value, x: Value, y: Value, z: Value) -> Value:
    return a + x, b + y, c + z


@triton.jit
def _draw_and_screen(
    row: Record, masses: Value, top: Value, rule: Record, floor: Record, least: Value, most: Value,
    key: Value, DTYPE: tl.constexpr,
) -> Value:  # fmt: skip
    """A draw, and whether the summaries alone show that it passes top-k and top-p, or fails them.

    Top-p's total lies between `least` and `most`.
    """
    column = _draw_ahead(row, masses, top, rule.scale, floor, key, DTYPE)
    value = load_logits(row, column, True, DTYPE)
    groups, most_ahead, least_ahead, first = 0, -weights_of(value, top, rule.scale), 0.0, 0
    while first < row.groups:
        # At most, all of each group that reaches the draw is ahead of it; at least, the tops are.
        weights, reaches = group_weights(
            row, masses, first, top, rule.scale, Bound(value, column + 1)
        )
        tops = load_tops(row, first)[0]
        top_weights = tl.where(tops > value, weights_of(tops, top, rule.scale), 0.0)
        count, whole, of_tops = tl.reduce((reaches.to(tl.int32), weights, top_weights), 0, _sums)
        groups, most_ahead, least_ahead = groups + count, most_ahead + whole, least_ahead + of_tops
        first += GROUP_BLOCK
    has_top_p = rule.top_p < 1
    passes = (groups * GROUP <= rule.top_k) & (~has_top_p | (most_ahead < rule.top_p * least))
    fails = (groups > rule.top_k) | (has_top_p & (least_ahead >= rule.top_p * most))
    return Bound(value, column), passes, fails


@triton.jit
def _counted_floor(top: Value, rule: Record) -> Record:
    """The bound that the tokens in top-p's total are ahead of."""
    return min_p_floor(top, tl.where(rule.top_p_after_min_p, rule.min_p_gap, -INFINITY))


# Most rows never get here. As a call, it leaves their path its registers.
@triton.jit(noinline=True)
def _settle(
    row: Record, work: Record, top: Value, rule: Record, drawn: Record, least: Value, most: Value,
    key: Value, DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> Value:  # fmt: skip
    """Tests a draw exactly. After each miss it draws again, among the tokens ahead of that.

    After top-k, top-p's total is the weight of the k best. Bounds on that decide nearly every
    draw, so it is searched for only when they do not.
    """
    k, scale, top_p, passes = rule.top_k, rule.scale, rule.top_p, rule.top_k < 0
    while ~passes:
        ahead = weigh_ahead(row, work, top, scale, drawn, DTYPE, THREADS, False)
        count, weight, total = ahead[0], ahead[1], least
        if (k < UNLIMITED) & (least < most):
            least = tl.maximum(least, weight * tl.minimum(k / tl.maximum(count, 1), 1.0))
            rest = tl.maximum(k - count, 0) * weights_of(drawn.value, top, scale)
            total, most = least, tl.minimum(most, weight + rest)
            if (count < k) & (top_p * least <= weight) & (weight < top_p * most):
                floor, target = _counted_floor(top, rule), weight / top_p
                total = weigh_kept(
                    row, work, top, scale, floor, k, INFINITY, target, DTYPE, THREADS
                )[1]
                most = tl.maximum(total, least)  # Used only after a miss, when it is no lower.
        passes = (count == 0) | ((count < k) & ((top_p == 1) | (weight < top_p * total)))
        if ~passes:
            key = _next_key(key)
            drawn, passes, _ = _draw_and_screen(
                row, work.masses_ahead, top, rule, drawn, least, most, key, DTYPE
            )
    return drawn.column


@triton.jit
def _draw_by_rejection(
    row: Record, work: Record, masses: Value, top: Value, rule: Record, floor: Record,
    total: Value, key: Value, DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> Value:  # fmt: skip
    """Draws until a token passes top-k and top-p."""
    least = total
    if (rule.top_p < 1) & rule.top_p_after_top_k & (rule.top_k < UNLIMITED):
        least = _least_top_k_weight(row, top, rule, _counted_floor(top, rule))
    drawn, passes, fails, tries = floor, rule.top_k < 0, rule.top_k > 0, 0
    while fails & (tries < QUICK_TRIES):
        key = _next_key(key)
        drawn, passes, fails = _draw_and_screen(
            row, masses, top, rule, floor, least, total, key, DTYPE
        )
        tries += 1
    column = drawn.column
    if ~passes:
        column = _settle(row, work, top, rule, drawn, least, total, key, DTYPE, THREADS)
    return column


@triton.jit
def _draw_filtered(
    row: Record, work: Record, top: Value, rule: Record, key: Value,
    DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> Value:  # fmt: skip
    floor, masses, total = min_p_floor(top, rule.min_p_gap), row.masses, 0.0
    is_small = rule.top_k <= SMALL_K
    if ~is_small | ((rule.top_p < 1) & ~rule.top_p_after_top_k):
        total = weigh_groups(row, masses, top, rule.scale, min_p_floor(top, -INFINITY))[1]
        if (rule.min_p_gap > -INFINITY) & (~is_small | rule.top_p_after_min_p):
            weight = weigh_ahead(row, work, top, rule.scale, floor, DTYPE, THREADS, False)[1]
            masses, total = work.masses_ahead, tl.where(rule.top_p_after_min_p, weight, total)
    if is_small:
        count = sort_best(row, work, top, rule.top_k, DTYPE, THREADS)
        column = _draw_sorted(work, count, top, rule, floor, total, key)
    elif (rule.top_p < 1) & (rule.top_p * total <= 1):  # The first token fills the nucleus.
        column = first_column(row, top, DTYPE)
    else:
        column = _draw_by_rejection(row, work, masses, top, rule, floor, total, key, DTYPE, THREADS)
    return column


@triton.jit
def draw_tokens(
    call: Record, DTYPE: tl.constexpr, THREADS: tl.constexpr, FILTERS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """With OVERLAPS this kernel starts beside the last summaries, and waits for them inside."""
    number = grid_entry()
    if number >= call.mask.arrays.logits_rows:
        return
    row = open_row(call, number, DTYPE)
    rule, key = read_rule(call.settings, number, row.columns), _row_key(call.settings, number)
    if FILTERS == TOP_P_ALONE:  # As constants, these let the compiler drop the other filters.
        top_k, gap = tl.full([], UNLIMITED, tl.int32), tl.full([], -INFINITY, tl.float32)
        rule = Rule(
            rule.scale, top_k, rule.top_p, gap, rule.top_p_after_top_k, rule.top_p_after_min_p
        )
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    top, token = find_top(row), tl.full([], -1, tl.int64)
    if top > -INFINITY:
        is_filtered = (rule.top_k < UNLIMITED) | (rule.top_p < 1) | (rule.min_p_gap > -INFINITY)
        if (rule.scale == 0) | (top == INFINITY) | (rule.top_k == 1):
            column = first_column(row, top, DTYPE)
        elif FILTERS != NO_FILTER and is_filtered:
            work = open_workspace(call.scratch, number, row)
            column = _draw_filtered(row, work, top, rule, key, DTYPE, THREADS)
        else:
            everything = min_p_floor(top, -INFINITY)
            column = _draw_ahead(row, row.masses, top, rule.scale, everything, key, DTYPE)
        token = call.mask.geometry.vocab_offset + column.to(tl.int64)
    tl.store(pointer(call.results.ids, tl.int64) + number, token)
