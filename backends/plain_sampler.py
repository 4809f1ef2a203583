"""The sampling rule in array operations, for every backend and library with no fused kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maskops.arrays.library import HOST, Array, as_rows
from maskops.arrays.lookup import adopted, layout_of, library_of
from maskops.contract.backend import Masker, Sampler
from maskops.contract.sampling import FILTERS, MAX_TEMPERATURE, Sampled, Sampling
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec

_GROUP = 256
"""Sums and draws go by groups of tokens, so that float32 does not swallow the unlikely ones."""


class RowSettings(NamedTuple):
    """A column for each setting. The seed and the step have become two 32-bit keys."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    key: Array
    second_key: Array


def plain_sampler(spec: Spec, prepare_mask: Callable[[Spec], Masker]) -> Sampler:
    """The backend's own kernel masks a copy of the logits."""
    layout, library, device = spec.logits, spec.logits.library, spec.logits.device
    copied = layout.contiguous(spec.columns)._replace(writable=True)
    mask = prepare_mask(replace(spec, logits=copied, sampling=frozenset()))
    rows_at_once = max(1, 2 ** (18 if device == HOST else 24) // max(1, spec.columns))

    def sample(logits: Array, bitmask: Array, selection: Selection, sampling: Sampling) -> Any:
        rows, values = selection.logits_rows, as_rows(logits)[:, : spec.columns]
        with library.using(device), np.errstate(all="ignore"):
            if selection.entries:
                masked = library.empty((rows, spec.columns), layout.dtype, device)
                masked[...] = library.cast(values, layout.dtype)
                mask(masked, bitmask, selection)
                values = masked
            settings, modes = row_settings(spec, sampling, rows), modes_of(spec, sampling)
            parts = []
            for start in range(0, rows, rows_at_once):
                part = slice(start, start + rows_at_once)
                own = settings and RowSettings(*(column[part] for column in settings))
                parts.append(sample_masked(spec, modes, values[part], own))
            arrays = [library.module.concatenate(pieces) for pieces in zip(*parts, strict=True)]
        return arrays[0] if sampling.logprobs is None else Sampled(*arrays)

    return sample


def row_settings(spec: Spec, sampling: Sampling, rows: int) -> RowSettings | None:
    """None for a greedy call."""
    if "temperature" not in spec.sampling:
        return None
    library, device = spec.logits.library, spec.logits.device

    def column(value: Any, dtype: str) -> Array:
        if isinstance(value, (int, float)):
            return library.full((rows, 1), value, dtype, device)
        if isinstance(value, np.ndarray):
            value = adopted(value.astype(dtype), library, device)
        return library.module.broadcast_to(library.cast(value, dtype).reshape(-1, 1), (rows, 1))

    def halves(value: Any) -> list[Array]:
        if isinstance(value, int):
            return [
                column((half + 2**31) % 2**32 - 2**31, "int32") for half in (value, value >> 32)
            ]
        wide = value.itemsize == 8 or "uint" not in str(value.dtype)
        return [column(value, "int32"), column(value >> 31 >> 1 if wide else 0, "int32")]

    is_shared = isinstance(sampling.seed, int) or tuple(sampling.seed.shape) != (rows,)
    row_numbers = library.arange(rows, device)[:, None] * int(is_shared)
    key, second_key = row_numbers, row_numbers * -0x61C8_8647 + 1
    for half in (*halves(sampling.seed), *halves(sampling.step)):
        key, second_key = _mix(second_key + _mix(key ^ half)), _mix(key + 0x3C6E_F372) ^ half
    top_k = sampling.top_k
    if not isinstance(top_k, int) and top_k.itemsize == 8:
        top_k = library_of(top_k).module.clip(top_k, 0, 2**31 - 1)
    return RowSettings(
        column(sampling.temperature, "float32"),
        column(top_k, "int32"),
        column(sampling.top_p, "float32"),
        column(sampling.min_p, "float32"),
        _mix(key ^ second_key),
        second_key,
    )


def modes_of(spec: Spec, sampling: Sampling) -> Sampling:
    """What `sample_masked` reads of it. Few values occur, so that few forms have to be compiled.

    Its `top_k` is a power of two that no row's exceeds, or 0 if any token may matter.
    """
    needs_all = "top_p" in spec.sampling and not sampling.top_p_after_top_k
    top_k: Any = 0 if needs_all else sampling.top_k
    if not isinstance(top_k, int):
        is_known = layout_of(top_k).device == HOST and top_k.min() > 0
        top_k = int(top_k.max()) if is_known else 0
    return Sampling(
        0.0, 1 << (top_k - 1).bit_length() if top_k > 0 else 0, 1.0, 0.0, 0, 0, *sampling[6:]
    )


def sample_masked(
    spec: Spec, modes: Sampling, masked: Array, settings: RowSettings | None
) -> tuple[Array, ...]:
    """The ids, or the arrays of a `Sampled`, for rows of logits that are already masked."""
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module
    values = library.cast(masked, f"float{max(32, 8 * spec.logits.itemsize)}")
    first = xp.argmax(values, axis=1)[:, None]
    top = library.take_along_rows(values, first)
    is_alive = (top > -math.inf) & ~xp.isnan(values).any(axis=1, keepdims=True)

    def token_ids(columns: Array, exist: Array) -> Array:
        return xp.where(exist, library.cast(columns, library.id_dtype) + spec.vocab_offset, -1)

    if settings is None and modes.logprobs is None:
        return (token_ids(first, is_alive)[:, 0],)

    width = -(-max(spec.columns, modes.logprobs or 0) // _GROUP) * _GROUP
    if width > spec.columns:
        shape, dtype = (len(values), width - spec.columns), f"float{8 * values.itemsize}"
        values = xp.concatenate([values, library.full(shape, -math.inf, dtype, device)], axis=1)
    # A first logit of +inf is the row's only candidate, so its weights are of no interest.
    is_weighed = is_alive & (top < math.inf)
    top = xp.where(is_weighed, top, 0.0)
    chosen, temperature = first, 1.0
    if settings is not None:
        draws = (settings.temperature > 0) & is_weighed
        clamped = xp.clip(settings.temperature, 1 / MAX_TEMPERATURE, MAX_TEMPERATURE)
        temperature = xp.where(draws, clamped, 1.0)
        near, groups = _best_groups(spec, values, modes.top_k)
        weights, kept = xp.exp(_log_weights(spec, near, top, temperature)), width
        if spec.sampling & FILTERS:
            is_kept, kept = _kept(spec, modes, near, top, temperature, settings)
            weights = weights * is_kept
        chosen = xp.where(draws, _drawn(spec, weights, groups, settings), first)
    ids = token_ids(chosen, is_alive)[:, 0]
    if modes.logprobs is None:
        return (ids,)

    temperature = 1.0 if modes.logprobs_after == "mask" else temperature
    total = xp.exp(_log_weights(spec, values, top, temperature)).sum(axis=1, keepdims=True)
    listed = xp.where(is_weighed, width, library.cast(is_alive, "int32"))
    if settings is not None and modes.logprobs_after == "filters":
        total = xp.where(draws, weights.sum(axis=1, keepdims=True), total)
        listed = xp.where(draws, kept, listed)

    def logprobs_of(columns: Array, exist: Array) -> Array:
        own = _log_weights(spec, library.take_along_rows(values, columns), top, temperature)
        return xp.where(exist, xp.where(is_weighed, own - xp.log(total), 0.0), -math.inf)

    leaders = _leaders(spec, values, modes.logprobs)
    exist = library.take_along_rows(values, leaders) > -math.inf
    exist = exist & (library.arange(modes.logprobs, device) < listed)
    return (
        ids,
        logprobs_of(chosen, is_alive)[:, 0],
        token_ids(leaders, exist),
        logprobs_of(leaders, exist),
    )


def _log_weights(spec: Spec, values: Array, top: Array, temperature: Array) -> Array:
    return spec.logits.library.cast(values - top, "float32") / temperature


def _best_groups(spec: Spec, values: Array, k: int) -> tuple[Array, Array]:
    """The logits of the k groups that hold the k best tokens, in order, and those groups' numbers.

    With k at 0 it gives every group.
    """
    library, device, count = spec.logits.library, spec.logits.device, values.shape[1] // _GROUP
    if not 0 < k < count:
        return values, library.module.broadcast_to(
            library.arange(count, device), (len(values), count)
        )
    by_group = values.reshape(-1, _GROUP)
    tops = library.row_maxima(by_group).reshape(-1, count)
    groups = library.sort(library.cast(library.stable_argsort(-tops)[:, :k], "int32"))
    places = groups + library.arange(len(values), device)[:, None] * count
    return by_group[places].reshape(len(values), -1), groups


def _leaders(spec: Spec, values: Array, count: int) -> Array:
    """The columns of each row's first tokens."""
    library = spec.logits.library
    near, groups = _best_groups(spec, values, max(count, 1))
    places = library.stable_argsort(-near)[:, :count]
    return library.take_along_rows(groups, places // _GROUP) * _GROUP + places % _GROUP


def _kept(
    spec: Spec, modes: Sampling, values: Array, top: Array, temperature: Array,
    settings: RowSettings,
) -> tuple[Array, Array]:  # fmt: skip
    """Which tokens top-k, min-p and top-p all keep, and how many."""
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module
    top_k, top_p, min_p = settings.top_k, settings.top_p, settings.min_p
    ordered = -library.sort(-values)
    if modes.top_k:
        ordered = ordered[:, : max(modes.top_k, _GROUP)]
    log_weights = _log_weights(spec, ordered, top, temperature)
    in_top_k = library.arange(ordered.shape[1], device) < xp.where(top_k > 0, top_k, 2**31 - 1)
    in_min_p = log_weights >= xp.log(xp.where((min_p > 0) & (min_p <= 1), min_p, 0.0))
    is_kept = in_top_k & in_min_p
    if "top_p" in spec.sampling:
        counted = weights = library.cast(xp.exp(log_weights), library.widest_float(device))
        counted = counted * in_top_k if modes.top_p_after_top_k else counted
        counted = counted * in_min_p if modes.top_p_after_min_p else counted
        within = xp.cumsum(weights.reshape(len(values), -1, _GROUP), axis=2)
        totals = within[:, :, -1:]
        before = (xp.cumsum(totals, axis=1) - totals + within).reshape(weights.shape) - weights
        is_off = ~((top_p >= 0) & (top_p < 1))
        is_kept = is_kept & ((before < top_p * counted.sum(axis=1, keepdims=True)) | is_off)
    count = xp.clip(is_kept.sum(axis=1, keepdims=True), 1, None)
    last = library.take_along_rows(ordered, count - 1)
    is_above, is_level = values > last, values == last
    room = count - is_above.sum(axis=1, keepdims=True)
    ties = xp.cumsum(library.cast(is_level, "int32"), axis=1)
    return is_above | (is_level & (ties <= room)), count


def _drawn(spec: Spec, weights: Array, groups: Array, settings: RowSettings) -> Array:
    """An exponential race between the groups, then one within the winner."""
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module

    def winner(entrants: Array, counters: Array) -> Array:
        bits = _mix(_mix(counters + settings.key) ^ settings.second_key) & (2**31 - 1)
        uniform = xp.clip((library.cast(bits, "float32") + 0.5) * 2.0**-31, 0.0, 1 - 2.0**-24)
        return xp.argmax(entrants / -xp.log1p(-uniform), axis=1)[:, None]

    places = library.arange(_GROUP, device)
    won = winner(weights.reshape(len(weights), -1, _GROUP).sum(axis=2), groups + _GROUP)
    own = library.take_along_rows(weights, library.cast(won, "int32") * _GROUP + places)
    return library.take_along_rows(groups, won) * _GROUP + winner(own, places)


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser, in the signed 32-bit arithmetic that every library has."""
    for shift, factor in ((16, -0x7A14_3595), (13, -0x3D4D_51CB), (16, 1)):
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * factor
    return bits
