"""Chooses tokens with array operations, for backends with no fused kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from maskops.backend import Chooser, Draw, Masker
from maskops.draws import HOTTEST
from maskops.layout import HOST, Array, Layout
from maskops.rows import Selection
from maskops.spec import Spec


def plain_chooser(spec: Spec, prepare_mask: Callable[[Spec], Masker]) -> Chooser:
    """The backend's own kernel marks the forbidden tokens in an array of zeros."""
    layout = spec.logits
    library, xp = layout.library, layout.library.module
    mark = prepare_mask(replace(spec, logits=layout.contiguous(layout.width)))
    rows_at_once = max(1, 2 ** (18 if layout.device == HOST else 24) // max(1, layout.width))

    def choose(logits: Array, bitmask: Array, selection: Selection, draw: Draw) -> Array:
        rows = selection.logits_rows
        logits = logits if logits.ndim == 2 else logits[None]
        is_greedy = isinstance(draw.temperature, float) and draw.temperature == 0
        with library.using(layout.device), np.errstate(all="ignore"):
            marks = library.empty((rows, layout.width), layout.dtype, layout.device)
            marks[...] = 0
            if selection.entries and spec.columns:
                mark(marks, bitmask, selection)
            ids = library.empty((rows,), "int64", layout.device)
            if not is_greedy:
                temperatures = library.empty((rows,), "float32", layout.device)
                temperatures[...] = draw.temperature
                uniforms = _uniforms(layout, draw.seed, rows)
            for start in range(0, rows, rows_at_once):
                part = slice(start, start + rows_at_once)
                allowed = marks[part].view(getattr(xp, f"int{8 * layout.itemsize}")) == 0
                values = library.cast(logits[part], f"float{max(32, 8 * layout.itemsize)}")
                values = xp.where(allowed, values, -math.inf)
                top = xp.amax(values, axis=1, keepdims=True)
                hits = allowed & ((values == top) | xp.isnan(values))
                if not is_greedy:
                    heat = temperatures[part, None]
                    drawn = _drawn(layout, values - top, heat, uniforms[part, None])
                    hits = xp.where((heat > 0) & drawn.any(axis=1, keepdims=True), drawn, hits)
                first = xp.argmax(hits.view(xp.uint8), axis=1)
                ids[part] = xp.where(hits.any(axis=1), first + spec.vocab_offset, -1)
        return ids

    return choose


def _widest_float(layout: Layout) -> str:
    return "float32" if layout.device.kind == "mps" else "float64"


def _drawn(layout: Layout, below_top: Array, temperatures: Array, uniforms: Array) -> Array:
    """True from the drawn token on. A row whose top is not finite has no such token."""
    xp = layout.library.module
    weights = xp.exp(below_top / xp.clip(temperatures, 1 / HOTTEST, HOTTEST))
    # In float32 a running sum over a vocabulary would swallow the unlikely tokens.
    sums = xp.cumsum(layout.library.cast(weights, _widest_float(layout)), axis=1)
    return (sums > uniforms * sums[:, -1:]) & (weights > 0)


def _uniforms(layout: Layout, seed: int | Array, rows: int) -> Array:
    """One number in [0, 1) for each row, computed on the device so that the seed may live there."""
    library = layout.library
    counters = library.empty((rows,), "int64", layout.device)
    counters[...] = 1
    keys = _scramble(counters * seed)
    bits = _scramble(keys + library.module.cumsum(counters, axis=0) * -0x61C8_8646_80B5_83EB)
    return library.cast(bits & (2**53 - 1), _widest_float(layout)) * 2.0**-53


def _scramble(bits: Array) -> Array:
    """SplitMix64's finaliser, in the signed arithmetic that all three libraries have."""
    for shift, factor in ((30, -0x40A7_B892_E31B_1A47), (27, -0x6B2F_B644_ECCE_EE15), (31, 1)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits
