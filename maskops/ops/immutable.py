"""Masking and sampling for JAX and MLX, whose arrays cannot change, in their own operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from maskops.arrays.library import HOST, Array, as_rows
from maskops.arrays.lookup import (
    LIBRARY_BY_TYPE,
    adopted,
    is_dispatched_tensor,
    library_named,
    library_of,
)
from maskops.backends.plain_sampler import RowSettings, modes_of, row_settings, sample_masked
from maskops.backends.words import signed_words, words_from
from maskops.contract.backend import BackendError
from maskops.contract.options import Options
from maskops.contract.results import nothing_sampled, only_row
from maskops.contract.sampling import Sampled, Sampling
from maskops.contract.selection import DeviceIndex, Selection
from maskops.contract.settings import SettingsReader
from maskops.contract.spec import Spec
from maskops.dispatch.plans import checked_call
from maskops.dispatch.registry import canonical
from maskops.ops.bitmask import pack_token_bitmask
from maskops.runtime.process import CACHE_SIZE, remember

_repeats: dict[Any, Callable[..., Array]] = {}


def holds(logits: Array) -> bool:
    library = LIBRARY_BY_TYPE.get(type(logits))
    if library is None and is_dispatched_tensor(logits):
        return False
    return not (library or library_of(logits, "logits")).is_mutable


def mask(logits: Array, bitmask: Array, options: dict[str, Any]) -> Array:
    key: Any = None
    if not options and type(bitmask) is type(logits):
        key = logits.shape, bitmask.shape, logits.dtype, bitmask.dtype, type(logits)
        if key in _repeats:
            return _repeats[key](logits, bitmask)
    spec, _, arrays = _checked(logits, bitmask, Options(**options), frozenset())
    if key:
        remember(_repeats, key, _masker(spec))
    return _masker(spec)(logits, *arrays)


def sample(
    logits: Array,
    bitmask: Array,
    options: Options,
    features: frozenset[str],
    given: tuple[Any, ...],
) -> Any:
    spec, selection, arrays = _checked(logits, bitmask, options, features)
    rows, (_, _, _, _, seed, *_) = selection.logits_rows, given
    if seed is None and "temperature" in features and spec.logits.library.is_traced(logits):
        raise ValueError(
            "seed is None inside a JAX transformation, which would repeat one draw at every call; "
            "pass seed, and a step that changes"
        )
    sampling = SettingsReader(spec.logits)(rows, *given)
    if rows and spec.columns:
        run = _sampler(spec, modes_of(spec, sampling))
        results = run(logits, arrays, _settings(spec, sampling, rows))
        result = results[0] if sampling.logprobs is None else Sampled(*results)
    else:
        result = nothing_sampled(spec.logits, rows, sampling.logprobs)
    return result if logits.ndim == 2 else only_row(result)


def _settings(spec: Spec, sampling: Sampling, rows: int) -> list[Array]:
    """Worked out in NumPy where they can be, as each uncompiled operation costs JAX 20 us."""
    logits = spec.logits
    if all(isinstance(value, (int, float, np.ndarray)) for value in sampling[:6]):
        spec = replace(spec, logits=logits._replace(library=library_named("numpy"), device=HOST))
    settings = row_settings(spec, sampling, rows) or ()
    return [adopted(column, logits.library, logits.device) for column in settings]


def _checked(
    logits: Array, bitmask: Array, options: Options, features: frozenset[str]
) -> tuple[Spec, Selection, list[Array]]:
    """With the arrays that `_masked` takes after the logits; none if no row has a mask."""
    spec, selection = checked_call(logits, bitmask, options, features)
    library, device = spec.logits.library, spec.logits.device
    if options.backend is not None and canonical(options.backend) != "auto":
        raise BackendError(f"backend={options.backend!r} cannot run on {library.name} arrays")
    if not selection.entries:
        return spec, selection, []
    indices: list[Any] = []
    if isinstance(selection.rows, list) and selection.is_checked:
        indices = [selection.mask_of_each_row()]
    elif spec.has_indices:
        mask_rows = selection.rows if selection.mask_rows is None else selection.mask_rows
        indices = [mask_rows] if selection.rows is None else [mask_rows, selection.rows]
    arrays = [i.array if isinstance(i, DeviceIndex) else np.array(i, np.int32) for i in indices]
    return spec, selection, [adopted(array, library, device) for array in (bitmask, *arrays)]


@lru_cache(maxsize=CACHE_SIZE)
def _masker(spec: Spec) -> Callable[..., Array]:
    return spec.logits.library.compiled(lambda *arrays: _masked(spec, *arrays))


@lru_cache(maxsize=CACHE_SIZE)
def _sampler(spec: Spec, modes: Sampling) -> Callable[..., Array]:
    def run(logits: Array, arrays: list[Array], settings: list[Array]) -> tuple[Array, ...]:
        masked = as_rows(_masked(spec, logits, *arrays))[:, : spec.columns]
        return sample_masked(spec, modes, masked, RowSettings(*settings) if settings else None)

    return spec.logits.library.compiled(run)


def _masked(
    spec: Spec, logits: Array, bitmask: Array = None, mask_rows: Array = None, rows: Array = None
) -> Array:
    if bitmask is None or not spec.columns:
        return logits
    library, device, xp = spec.logits.library, spec.logits.device, spec.logits.library.module
    values, width = as_rows(logits), spec.logits.width
    words = signed_words(library, as_rows(bitmask))
    words = words[: len(values)] if mask_rows is None else words
    words = words_from(library, device, words, spec.vocab_offset, width)
    if mask_rows is not None:
        # Two more rows: one that allows nothing, for a bad index, and one that allows all, for -1.
        extra = [library.full((1, words.shape[1]), word, "int32", device) for word in (0, -1)]
        picks = xp.where((mask_rows >= 0) & (mask_rows < len(words)), mask_rows, len(words))
        words = xp.concatenate([words, *extra])[xp.where(mask_rows == -1, len(words) + 1, picks)]
    if spec.columns < width:
        is_left_alone = np.arange(32 * words.shape[1]) >= spec.columns
        words = words | adopted(pack_token_bitmask(is_left_alone), library, device)
    # Both compilers vectorise this flat form. Others, or slicing the logits, take up to ten times
    # as long.
    bits = (words[:, :, None] >> library.arange(32, device) & 1).reshape(len(words), -1)[:, :width]
    if rows is not None:  # A row may be named twice, and then both masks apply.
        spare = len(values)
        targets = xp.where((rows >= 0) & (rows < spare), rows, spare)
        bits = (
            library.full((spare + 1, width), 1, "int32", device).at[targets].add(bits - 1)[:spare]
        )
    return xp.where(bits.reshape(-1) == 1, logits.reshape(-1), -math.inf).reshape(logits.shape)
