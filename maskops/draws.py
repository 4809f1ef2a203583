"""Checks `temperature` and `seed`, and puts them where a kernel can read them."""

from __future__ import annotations

import os
from numbers import Integral, Real

import numpy as np

from maskops.arrays import library_of
from maskops.backend import Draw
from maskops.layout import HOST, Array, Layout
from maskops.spec import NEGATIVE_INFINITY_BITS, check_reachable

HOTTEST = 1e37
"""Infinity is clamped to this, so that its reciprocal stays a normal float32."""

_INTEGERS = ("int32", "int64")


def read_draw(temperature: object, seed: object, logits: Layout, rows: int) -> Draw:
    temperatures = _read_temperature(temperature, logits, rows)
    is_greedy = isinstance(temperatures, float) and temperatures == 0
    if seed is None:
        seed = 0 if is_greedy else int.from_bytes(os.urandom(8), "little")
    seed = _read_seed(seed, logits)
    if logits.library.name == "cupy":
        _refuse_capture(logits, "CuPy's memory pool would reuse the call's scratch memory")
    if isinstance(seed, int) and not is_greedy:
        _refuse_capture(
            logits,
            "every replay would repeat the same draw; pass seed as an integer array on the GPU, "
            "and change it between replays",
        )
    return Draw(temperatures, seed)


def _refuse_capture(logits: Layout, reason: str) -> None:
    if logits.device != HOST and logits.library.is_capturing(logits.device):
        raise RuntimeError(f"this call cannot be captured in a CUDA graph: {reason}")


def _read_temperature(value: Array, logits: Layout, rows: int) -> float | Array:
    if type(value) is float or (isinstance(value, Real) and not isinstance(value, bool)):
        if not float(value) >= 0:
            raise ValueError(f"temperature is {value}; expected 0 or more")
        return min(float(value), HOTTEST)
    if isinstance(value, (list, tuple)):
        value = np.asarray(value)
    source = library_of(value, "temperature", "a number, or a list or array with one for each row")
    layout = source.layout(value)
    if layout.dtype not in (*NEGATIVE_INFINITY_BITS, *_INTEGERS):
        raise TypeError(f"temperature has dtype {layout.dtype}; expected real numbers")
    if tuple(value.shape) not in ((), (rows,)):
        raise ValueError(
            f"temperature has shape {tuple(value.shape)}; expected a number or shape ({rows},)"
        )
    check_reachable("temperature", layout.device, logits.device)
    if layout.device == HOST:
        _refuse_capture(logits, "temperature is an array on the host; move it to the GPU")
        value = source.to_numpy(source.cast(value, "float64"))
        if not (value >= 0).all():
            raise ValueError(f"temperature holds {value[~(value >= 0)][0]}; expected 0 or more")
        value = np.asarray(np.minimum(value, HOTTEST), np.float32)
    return _beside(logits, value, "float32", rows)


def _read_seed(value: Array, logits: Layout) -> int | Array:
    if type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        return (int(value) + 2**63) % 2**64 - 2**63
    layout = library_of(value, "seed", "an integer or an array that holds one").layout(value)
    if layout.dtype not in _INTEGERS:
        raise TypeError(f"seed has dtype {layout.dtype}; expected int32 or int64")
    if tuple(value.shape) not in ((), (1,)):
        raise ValueError(f"seed has shape {tuple(value.shape)}; expected one element")
    check_reachable("seed", layout.device, logits.device)
    return value.item() if layout.device == HOST else _beside(logits, value, "int64", 1)


def _beside(logits: Layout, array: Array, dtype: str, length: int) -> Array:
    """`array` as a contiguous vector in the logits' library and on their device."""
    library = logits.library
    array = library.adopt(array, logits.device)
    layout = library.layout(array)
    if array.ndim == 1 and layout.dtype == dtype and layout.column_stride == layout.itemsize:
        return array
    vector = library.empty((length,), dtype, logits.device)
    with library.using(logits.device):
        vector[...] = library.cast(array, dtype)
    return vector
