"""Each row's likeliest tokens, and the log-probabilities of those and of the chosen one."""

from __future__ import annotations

import triton
import triton.language as tl

from maskops.backends import arguments
from maskops.backends.triton.addressing import Record, Value, grid_entry, pointer
from maskops.backends.triton.sampler.ranking import open_workspace
from maskops.backends.triton.sampler.rows import (
    INFINITY,
    LOG2_E,
    UNLIMITED,
    find_top,
    first_column,
    load_logits,
    min_p_floor,
    open_row,
    read_rule,
    weigh_groups,
)
from maskops.backends.triton.sampler.search import NO_TARGET, sort_best, weigh_kept

AFTER_MASK = tl.constexpr(arguments.AFTER_MASK)
AFTER_FILTERS = tl.constexpr(arguments.AFTER_FILTERS)


@triton.jit
def _weigh_filtered(
    row: Record, work: Record, top: Value, rule: Record, total: Value,
    DTYPE: tl.constexpr, THREADS: tl.constexpr,
) -> Value:  # fmt: skip
    """The count and the weight of what all the filters keep, given the weight of all candidates."""
    has_top_p, count = rule.top_p < 1, 0
    k = tl.where(rule.top_p_after_top_k, rule.top_k, UNLIMITED)
    gap = tl.where(rule.top_p_after_min_p, rule.min_p_gap, -INFINITY)
    # One search for top-p's total, if other filters narrow it, and one for the cut. A loop, so
    # that the search is compiled once.
    searches = tl.where(has_top_p & ((k < UNLIMITED) | (gap > -INFINITY)), 2, 1)
    while searches > 0:
        budget = tl.full([], INFINITY, tl.float32)
        if searches == 1:
            k, gap = rule.top_k, rule.min_p_gap
            budget = tl.where(has_top_p, tl.maximum(rule.top_p * total, 0.5), INFINITY)
        floor = min_p_floor(top, gap)
        count, total = weigh_kept(
            row, work, top, rule.scale, floor, k, budget, NO_TARGET, DTYPE, THREADS
        )
        searches -= 1
    return count, total


@triton.jit
def _logprobs(values: Value, top: Value, scale: Value, total: Value) -> Value:
    gaps = tl.where(values == top, 0.0, values - top)  # The top may be +inf.
    return (gaps * (scale / LOG2_E)).to(tl.float32) - tl.log(total)


@triton.jit
def write_logprobs(
    call: Record, DTYPE: tl.constexpr, THREADS: tl.constexpr, OVERLAPS: tl.constexpr
) -> None:
    """With OVERLAPS this kernel runs beside the draw, and waits for it only at the end."""
    number, settings, results = grid_entry(), call.settings, call.results
    if number >= call.mask.arrays.logits_rows:
        return
    row = open_row(call, number, DTYPE)
    rule, work = read_rule(settings, number, row.columns), open_workspace(call.scratch, number, row)
    is_tempered = (rule.scale > 0) & (settings.logprobs_after != AFTER_MASK)
    scale, offset = tl.where(is_tempered, rule.scale, LOG2_E), call.mask.geometry.vocab_offset

    top, total = find_top(row), 1.0
    count = tl.where(top > -INFINITY, tl.minimum(settings.logprobs, row.columns), 0).to(tl.int32)
    if top == INFINITY:
        count = tl.minimum(count, 1)
        tl.store(work.sorted_values, top)
        tl.store(work.sorted_columns, first_column(row, top, DTYPE))
        tl.debug_barrier()
    elif top > -INFINITY:
        masses = row.untempered_masses + tl.where(is_tempered, -row.groups, 0)
        total = weigh_groups(row, masses, top, scale, min_p_floor(top, -INFINITY))[1]
        is_filtered = (rule.top_k < UNLIMITED) | (rule.top_p < 1) | (rule.min_p_gap > -INFINITY)
        if is_tempered & is_filtered & (settings.logprobs_after == AFTER_FILTERS):
            kept, total = _weigh_filtered(row, work, top, rule, total, DTYPE, THREADS)
            count = tl.minimum(count, kept)
        if count > 0:
            count = sort_best(row, work, top, count, DTYPE, THREADS)

    first = 0
    while first < settings.logprobs:
        places = first + tl.arange(0, THREADS)
        values = tl.load(work.sorted_values + places, mask=places < count, other=0.0)
        columns = tl.load(work.sorted_columns + places, mask=places < count, other=0)
        ids = tl.where(places < count, offset + columns.to(tl.int64), -1)
        logprobs = tl.where(places < count, _logprobs(values, top, scale, total), -INFINITY)
        at, is_asked = number * settings.logprobs + places, places < settings.logprobs
        tl.store(pointer(results.top_ids, tl.int64) + at, ids, mask=is_asked)
        tl.store(pointer(results.top_logprobs, tl.float32) + at, logprobs, mask=is_asked)
        first += THREADS

    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    token = tl.load(pointer(results.ids, tl.int64) + number, volatile=True)
    chosen = _logprobs(load_logits(row, token - offset, token >= 0, DTYPE), top, scale, total)
    tl.store(
        pointer(results.logprobs, tl.float32) + number, tl.where(token >= 0, chosen, -INFINITY)
    )
