"""The fused CPU sampler.

One pass finds each group's top logit. Top-k then reads only the k best groups again. Top-p without
it draws from the whole softmax and tests the token, so that nothing has to be put in order.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from maskops.backends.arguments import (
    AFTER_FILTERS,
    AFTER_MASK,
    MaskArguments,
    Results,
    Settings,
    Vector,
)
from maskops.backends.cpu_numba.bitmask import (
    Share,
    function,
    inlined,
    open_mask,
    own_entries,
    read_integer,
)
from maskops.backends.cpu_numba.candidates import (
    UNLIMITED,
    Bound,
    Row,
    Scratch,
    collect,
    is_ahead,
    list_best,
    logit_at,
    new_scratch,
    select,
    sort_list,
    summarise,
    weigh_ahead,
)
from maskops.backends.cpu_numba.vectors import as_logit, load_float32, record_loader, store
from maskops.contract.sampling import MAX_TEMPERATURE


class SampleCall(NamedTuple):
    share: Share
    mask: MaskArguments
    """With no `rows`. `mask_rows` may hold -1."""
    settings: Settings
    results: Results


class Rule(NamedTuple):
    """A row's settings."""

    scale: float
    """The reciprocal of the temperature, or 0 for greedy."""
    top_k: int
    top_p: float
    min_p: float
    top_p_after_top_k: bool
    top_p_after_min_p: bool


_load_call = record_loader(SampleCall)
_EVERYTHING = Bound(-math.inf, 0)


@inlined
def _read_real(vector: Vector, row: int) -> float:
    if vector.itemsize == 0:
        return np.int64(vector.address).view(np.float64)
    return load_float32(vector.address + row * vector.stride)


@inlined
def _read_rule(settings: Settings, row: int, columns: int) -> Rule:
    # In float32, so that a number and an array of that number give the same draw.
    temperature = _read_real(settings.temperature, row)
    clamped = np.float64(np.float32(max(temperature, 1 / MAX_TEMPERATURE)))
    top_k = read_integer(settings.top_k, row, settings.top_k.address)
    return Rule(
        1 / clamped if temperature > 0 else 0.0,
        top_k if 0 < top_k < columns else UNLIMITED,
        np.float64(np.float32(_read_real(settings.top_p, row))),
        np.float64(np.float32(_read_real(settings.min_p, row))),
        settings.top_p_after_top_k != 0,
        settings.top_p_after_min_p != 0,
    )


@inlined
def _mix(key: Any, counter: int) -> Any:
    """Output number `counter` of the SplitMix64 generator that starts from `key`."""
    bits = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E37_79B9_7F4A_7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58_476D_1CE4_E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D0_49BB_1331_11EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def _row_key(settings: Settings, row: int) -> Any:
    seed = _mix(read_integer(settings.seed, row, settings.seed.address), 0)
    key = _mix(seed, read_integer(settings.step, row, settings.step.address))
    return _mix(key, 0 if settings.seed.stride else row)


@function
def _pick(weights: Any, count: int, bits: Any) -> int:
    """A place, in proportion to its weight."""
    total = 0.0
    for at in range(count):
        total += weights[at]
    left, picked = np.int64(bits >> np.uint64(11)) * 2.0**-53 * total, 0
    for at in range(count):
        if weights[at] > 0:
            picked, left = at, left - weights[at]
            if left < 0:
                break
    return picked


@function
def _weigh_list(scratch: Scratch, count: int, top: float, scale: float) -> float:
    total = 0.0
    for at in range(count):
        weight = scratch.weights[at] = math.exp((scratch.values[at] - top) * scale)
        total += weight
    return total


@inlined
def _min_p_floor(top: float, rule: Rule) -> Bound:
    if rule.min_p == 0:
        return _EVERYTHING
    return Bound(top + math.log(rule.min_p) / rule.scale, UNLIMITED)


@function
def _list_kept(row: Row, scratch: Scratch, top: float, rule: Rule) -> int:
    """Lists the tokens that all the filters keep, with their weights, and gives their count."""
    floor, k, scale = _min_p_floor(top, rule), rule.top_k, rule.scale
    if rule.top_p == 1:
        count = list_best(row, scratch, floor, k)
        _weigh_list(scratch, count, top, scale)
        return count
    counted = floor if rule.top_p_after_min_p else _EVERYTHING
    if rule.top_p_after_top_k and k < UNLIMITED:
        count = list_best(row, scratch, counted, k)
        total = _weigh_list(scratch, count, top, scale)
    else:
        total = weigh_ahead(row, scratch, top, scale, counted)
        # Tokens this light cannot fill what top-p leaves out, even all together.
        lightest = top + math.log((1 - rule.top_p) * total / row.columns) / scale
        bound = Bound(min(lightest, top), UNLIMITED) if lightest > floor.value else floor
        count = list_best(row, scratch, bound, k)
        _weigh_list(scratch, count, top, scale)
    k = 0
    for at in range(count):
        k += is_ahead(scratch.values[at], scratch.columns[at], floor)
    return select(scratch, 0, count, k, max(rule.top_p * total, 0.5))


@function
def _draw_by_rejection(row: Row, scratch: Scratch, top: float, rule: Rule, key: Any) -> int:
    """Draws until a token is in the nucleus, each time among those ahead of the last miss."""
    bound, scale, total = _min_p_floor(top, rule), rule.scale, 0.0
    if rule.top_p < 1 and rule.min_p > 0 and not rule.top_p_after_min_p:
        total = weigh_ahead(row, scratch, top, scale, _EVERYTHING)
    budget = rule.top_p * max(total, weigh_ahead(row, scratch, top, scale, bound))
    while True:
        key = _mix(key, 2)
        group = _pick(scratch.masses, len(scratch.masses), _mix(key, 0))
        count = collect(row, scratch, bound, group, group + 1)
        _weigh_list(scratch, count, top, scale)
        at = _pick(scratch.weights, count, _mix(key, 1))
        bound = Bound(scratch.values[at], scratch.columns[at] + 0)  # As an int64.
        if rule.top_p == 1 or weigh_ahead(row, scratch, top, scale, bound) < max(budget, 0.5):
            return bound.column


@function
def _choose(row: Row, scratch: Scratch, top: float, rule: Rule, key: Any) -> int:
    if rule.scale == 0 or top == math.inf:
        group = 0
        while scratch.tops[group] != top:
            group += 1
        collect(row, scratch, Bound(top, UNLIMITED), group, group + 1)
        return scratch.columns[0]
    if rule.top_k == UNLIMITED:
        return _draw_by_rejection(row, scratch, top, rule, key)
    return scratch.columns[_pick(scratch.weights, _list_kept(row, scratch, top, rule), key)]


@function
def _write_logprobs(
    call: SampleCall, number: int, row: Row, scratch: Scratch, top: float, rule: Rule, chosen: int
) -> None:
    after, asked, results = call.settings.logprobs_after, call.settings.logprobs, call.results
    scale = rule.scale if rule.scale > 0 and after != AFTER_MASK else 1.0
    count, log_total, logprob = 0, 0.0, -math.inf
    if chosen >= 0 and top == math.inf:
        count, top, logprob = min(asked, 1), 0.0, 0.0
        scratch.values[0], scratch.columns[0] = 0.0, chosen
    elif chosen >= 0:
        is_filtered = rule.top_k < UNLIMITED or rule.top_p < 1 or rule.min_p > 0
        if after == AFTER_FILTERS and rule.scale > 0 and is_filtered:
            kept = _list_kept(row, scratch, top, rule)
            log_total = math.log(_weigh_list(scratch, kept, top, scale))
            count = select(scratch, 0, kept, asked, math.inf)
        else:
            log_total = math.log(weigh_ahead(row, scratch, top, scale, _EVERYTHING))
            count = list_best(row, scratch, _EVERYTHING, asked) if asked else 0
        sort_list(scratch, count)
        logprob = (logit_at(row, chosen) - top) * scale - log_total
    store(results.logprobs + 4 * number, np.float32(logprob))
    for at in range(asked):
        token, logprob = -1, -math.inf
        if at < count:
            token = row.mask.vocab_offset + scratch.columns[at]
            logprob = (scratch.values[at] - top) * scale - log_total
        store(results.top_ids + 8 * (number * asked + at), token)
        store(results.top_logprobs + 4 * (number * asked + at), np.float32(logprob))


def sample_rows(pointer: Any) -> int:
    """As `mask_rows`, for a `SampleCall`. The pointer's type tells the logits' own."""
    call = _load_call(pointer)
    arrays, geometry, budget = call.mask.arrays, call.mask.geometry, call.share.budget
    number, stop = own_entries(call.share)
    fill, columns = as_logit(pointer, geometry.fill), geometry.columns
    scratch = new_scratch(columns)
    while budget > 0 and number < stop:
        mask_row = read_integer(call.mask.mask_rows, number, number) if arrays.entries else -1
        start, mask = arrays.logits + number * geometry.row_stride, open_mask(call.mask, mask_row)
        row = Row(fill, start, geometry.column_stride, columns, mask, mask_row < 0)
        rule, chosen = _read_rule(call.settings, number, columns), -1
        top, read = summarise(row, scratch.tops)
        if top > -math.inf:
            chosen = _choose(row, scratch, top, rule, _row_key(call.settings, number))
        store(call.results.ids + 8 * number, chosen + geometry.vocab_offset if chosen >= 0 else -1)
        if call.settings.logprobs >= 0:
            _write_logprobs(call, number, row, scratch, top, rule, chosen)
        budget -= (3 if rule.scale else 1) * read + columns // 64
        number += 1
    return number
