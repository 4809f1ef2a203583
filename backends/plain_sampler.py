"""The sampling rule in array operations, for every backend and library with no fused kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maskops.arrays.library import HOST, Array, as_rows
from maskops.arrays.lookup import adopted, library_of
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
    ufunc_errors: Any = {"all": "ignore"}

    def sample(logits: Array, bitmask: Array, selection: Selection, sampling: Sampling) -> Any:
        rows, values = selection.logits_rows, as_rows(logits)[:, : spec.columns]
        with library.using(device), np.errstate(**ufunc_errors):
            if selection.entries:
                masked = library.empty((rows, spec.columns), layout.dtype, device)
                masked[...] = library.cast(values, layout.dtype)
                mask(masked, bitmask, selection)
                values = masked
            settings, parts = row_settings(spec, sampling, rows), []
            for start in range(0, rows, rows_at_once):
                part = slice(start, start + rows_at_once)
                own = settings and RowSettings(*(column[part] for column in settings))
                parts.append(sample_masked(spec, sampling, values[part], own))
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


def sample_masked(
    spec: Spec, sampling: Sampling, masked: Array, settings: RowSettings | None
) -> tuple[Array, ...]:
    """The ids, or the arrays of a `Sampled`, for rows of logits that are already masked.

    It reads only the last four fields of `sampling`, so that one compiled form serves all settings.
    """
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module
    values = library.cast(masked, f"float{max(32, 8 * spec.logits.itemsize)}")
    top, first = library.row_maxima(values), xp.argmax(values, axis=1)[:, None]
    is_alive = (top > -math.inf) & ~xp.isnan(values).any(axis=1, keepdims=True)

    def token_ids(columns: Array, exist: Array) -> Array:
        return xp.where(exist, library.cast(columns, library.id_dtype) + spec.vocab_offset, -1)

    if settings is None and sampling.logprobs is None:
        return (token_ids(first, is_alive)[:, 0],)

    width = -(-max(spec.columns, sampling.logprobs or 0) // _GROUP) * _GROUP
    if width > spec.columns:
        shape, dtype = (len(values), width - spec.columns), f"float{8 * values.itemsize}"
        values = xp.concatenate([values, library.full(shape, -math.inf, dtype, device)], axis=1)
    columns = library.arange(width, device)
    # A first logit of +inf is the row's only candidate.
    values = xp.where(top < math.inf, values, xp.where(columns == first, 0.0, -math.inf))
    top = xp.where(xp.isfinite(top), top, 0.0)
    described = log_weights = library.cast(values - top, "float32")
    chosen, is_described = first, values > -math.inf
    if settings is not None:
        draws = settings.temperature > 0
        temperature = xp.clip(settings.temperature, 1 / MAX_TEMPERATURE, MAX_TEMPERATURE)
        temperature = xp.where(draws, temperature, 1.0)
        log_weights = log_weights / temperature
        described = described if sampling.logprobs_after == "mask" else log_weights
        if spec.sampling & FILTERS:
            is_kept = _kept(spec, sampling, values, top, temperature, settings) | ~draws
            log_weights = xp.where(is_kept, log_weights, -math.inf)
            if sampling.logprobs_after == "filters":
                described, is_described = log_weights, is_described & is_kept
        chosen = xp.where(draws, _drawn(spec, xp.exp(log_weights), settings), first)
    ids = token_ids(chosen, is_alive)[:, 0]
    if sampling.logprobs is None:
        return (ids,)

    logprobs = described - xp.log(xp.exp(described).sum(axis=1, keepdims=True))
    logprobs = xp.where(is_alive, logprobs, -math.inf)
    leaders = library.stable_argsort(-values) if sampling.logprobs > 1 else first
    leaders = leaders[:, : sampling.logprobs]
    return (
        ids,
        library.take_along_rows(logprobs, chosen)[:, 0],
        token_ids(leaders, library.take_along_rows(is_described, leaders) & is_alive),
        library.take_along_rows(logprobs, leaders),
    )


def _kept(
    spec: Spec, sampling: Sampling, values: Array, top: Array, temperature: Array,
    settings: RowSettings,
) -> Array:  # fmt: skip
    """Which tokens top-k, min-p and top-p all keep."""
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module
    top_k, top_p, min_p = settings.top_k, settings.top_p, settings.min_p
    ordered = -library.sort(-values)
    log_weights = library.cast(ordered - top, "float32") / temperature
    in_top_k = library.arange(values.shape[1], device) < xp.where(top_k > 0, top_k, 2**31 - 1)
    in_min_p = log_weights >= xp.log(xp.where((min_p > 0) & (min_p <= 1), min_p, 0.0))
    is_kept = in_top_k & in_min_p
    if "top_p" in spec.sampling:
        counted = weights = library.cast(xp.exp(log_weights), library.widest_float(device))
        counted = counted * in_top_k if sampling.top_p_after_top_k else counted
        counted = counted * in_min_p if sampling.top_p_after_min_p else counted
        within = xp.cumsum(weights.reshape(len(values), -1, _GROUP), axis=2)
        totals = within[:, :, -1:]
        before = (xp.cumsum(totals, axis=1) - totals + within).reshape(weights.shape) - weights
        is_off = ~((top_p >= 0) & (top_p < 1))
        is_kept = is_kept & ((before < top_p * counted.sum(axis=1, keepdims=True)) | is_off)
    count = xp.clip(is_kept.sum(axis=1, keepdims=True), 1, None)
    last = library.take_along_rows(ordered, count - 1)
    is_above, is_level = values > last, values == last
    room = count - is_above.sum(axis=1, keepdims=True)
    return is_above | (is_level & (xp.cumsum(library.cast(is_level, "int32"), axis=1) <= room))


def _drawn(spec: Spec, weights: Array, settings: RowSettings) -> Array:
    """An exponential race between the groups, then one within the winner."""
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module

    def winner(entrants: Array, first_counter: int) -> Array:
        counters = library.arange(entrants.shape[1], device) + first_counter
        bits = _mix(_mix(counters + settings.key) ^ settings.second_key) & (2**31 - 1)
        uniform = xp.clip((library.cast(bits, "float32") + 0.5) * 2.0**-31, 0.0, 1 - 2.0**-24)
        return xp.argmax(entrants / -xp.log1p(-uniform), axis=1)[:, None]

    start = winner(weights.reshape(len(weights), -1, _GROUP).sum(axis=2), _GROUP) * _GROUP
    places = library.cast(start, "int32") + library.arange(_GROUP, device)
    return start + winner(library.take_along_rows(weights, places), 0)


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser, in the signed 32-bit arithmetic that every library has."""
    for shift, factor in ((16, -0x7A14_3595), (13, -0x3D4D_51CB), (16, 1)):
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * factor
    return bits
