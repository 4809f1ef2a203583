"""The one pass over the logits. It reads only the 16-byte packs that hold an allowed token."""

from __future__ import annotations

import triton
import triton.language as tl

from maskops.backends import arguments
from maskops.backends.triton.addressing import Record, Value, busy_steps, grid_entry
from maskops.backends.triton.sampler.rows import (
    GROUP,
    GROUP_LANES,
    INFINITY,
    LOG2_E,
    SMALL_K,
    by_group,
    by_lane,
    fetch_groups,
    group_values,
    larger,
    load_words,
    open_row,
    read_rule,
    weights_of,
)

AFTER_MASK = tl.constexpr(arguments.AFTER_MASK)
STEP_GROUPS = tl.constexpr(4)
"""What one warp has in flight at once."""


@triton.jit
def _group_masses(values: Value, tops: Value, scale: Value) -> Value:
    tops = tl.where(tops > -INFINITY, tops, 0.0)
    weights = weights_of(values, by_lane(tops)[None, :, None], scale)
    return tl.sum(by_group(tl.sum(tl.sum(weights, 2), 0)), 1)


@triton.jit
def _summarise_step(
    row: Record, first: Value, scale: Value, needs_masses: Value, needs_untempered: Value,
    DTYPE: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    lane_groups = first + tl.arange(0, STEP_GROUPS * GROUP_LANES) // GROUP_LANES
    values = group_values(lane_groups, fetch_groups(row, lane_groups, DTYPE, True, WHOLE), DTYPE)[0]
    lane_tops = tl.reduce(tl.reduce(values, 2, larger), 0, larger)
    tops = tl.reduce(by_group(lane_tops), 1, larger)
    groups = first + tl.arange(0, STEP_GROUPS)
    tl.store(row.tops + groups, tops)
    if needs_masses:
        tl.store(row.masses + groups, _group_masses(values, tops, scale))
    if needs_untempered:
        tl.store(row.untempered_masses + groups, _group_masses(values, tops, LOG2_E))


@triton.jit
def summarise_groups(
    call: Record, DTYPE: tl.constexpr, STEPS: tl.constexpr, OVERLAPS: tl.constexpr
) -> None:
    """A program, of one warp, scans the words of `STEPS` steps and visits those that allow any."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    number = grid_entry()
    if number >= call.mask.arrays.logits_rows:
        return
    row = open_row(call, number, DTYPE)
    first = tl.program_id(0) * (STEPS * STEP_GROUPS)
    words = load_words(row, first * (GROUP // 32) + tl.arange(0, STEPS * STEP_GROUPS * GROUP // 32))
    busy = busy_steps(words, STEPS)
    own = tl.arange(0, STEPS * STEP_GROUPS)
    is_empty = (busy >> own // STEP_GROUPS & 1 == 0) & (first + own < row.groups)
    tl.store(row.tops + first + own, -INFINITY, mask=is_empty)
    if busy == 0:
        return

    rule, settings = read_rule(call.settings, number, row.columns), call.settings
    has_logprobs, is_tempered = settings.logprobs >= 0, settings.logprobs_after != AFTER_MASK
    needs_whole_mass = (rule.top_k > SMALL_K) | ((rule.top_p < 1) & ~rule.top_p_after_top_k)
    needs_masses = (rule.scale > 0) & (needs_whole_mass | (has_logprobs & is_tempered))
    needs_untempered = has_logprobs & ~(is_tempered & (rule.scale > 0))
    is_free = (row.free_bits != 0) & row.has_whole_packs
    while (busy != 0) & (first < row.groups):
        if busy & 1:
            # Testing bits is most of a step's arithmetic, and a free row needs none of it.
            if is_free & ((first + STEP_GROUPS) * GROUP <= row.columns):
                _summarise_step(row, first, rule.scale, needs_masses, needs_untempered, DTYPE, True)
            else:
                _summarise_step(
                    row, first, rule.scale, needs_masses, needs_untempered, DTYPE, False
                )
        busy >>= 1
        first += STEP_GROUPS
