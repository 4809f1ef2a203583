"""Checks a call's arrays and options, and describes it to the backends."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from maskops.arrays import library_of
from maskops.layout import HOST, Array, Device, Layout

NEGATIVE_INFINITY_BITS = {
    "float16": 0xFC00,
    "bfloat16": 0xFF80,
    "float32": 0xFF80_0000,
    "float64": 0xFFF0_0000_0000_0000,
}
_LARGEST_OPTION = 2**62  # Leaves room to add a column in a kernel's 64-bit arithmetic.


@dataclass(frozen=True)
class Spec:
    """A checked call, less what changes from step to step: row counts, indices and addresses."""

    logits: Layout
    bitmask: Layout
    columns: int
    """How many leading columns the mask governs; the others stay as they are."""
    vocab_offset: int = 0
    indices: Device | None = None
    """Where `indices` lives, or None if the call has none."""
    bitmask_indices: Device | None = None
    non_blocking: bool = False

    @property
    def fill(self) -> int:
        """The bits of -inf."""
        return NEGATIVE_INFINITY_BITS[self.logits.dtype]

    @property
    def host_inputs(self) -> list[str]:
        """The arguments that have to cross from the host to the logits' device."""
        places = {
            "bitmask": self.bitmask.device,
            "indices": self.indices,
            "bitmask_indices": self.bitmask_indices,
        }
        return [name for name, place in places.items() if place == HOST != self.logits.device]

    @property
    def rows_may_collide(self) -> bool:
        """Unchecked indices may give one row two masks, and then both have to apply."""
        places = {self.indices, self.bitmask_indices}
        return None not in places and places != {HOST}


def whole_number(argument: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} is {value!r}; expected an integer")
    if not least <= int(value) <= _LARGEST_OPTION:
        raise ValueError(f"{argument} is {value}; expected an integer from {least} to 2**62")
    return int(value)


def rows_layout(argument: str, array: Array, dtypes: tuple[str, ...]) -> Layout:
    """The layout of an array that has to be one or more rows of one of `dtypes`."""
    layout = library_of(array, argument).layout(array)
    if layout.dtype not in dtypes:
        advice = ""
        if argument == "bitmask" and layout.dtype == "bool":
            advice = " (maskops.pack_token_bitmask packs a bool mask)"
        raise TypeError(
            f"{argument} has dtype {layout.dtype}; expected {' or '.join(dtypes)}{advice}"
        )
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} has shape {tuple(array.shape)}; expected 1 or 2 dimensions")
    return layout


def bitmask_layout(bitmask: Array) -> Layout:
    return rows_layout("bitmask", bitmask, ("int32", "uint32"))


def check_vocab_size(vocab_size: int, bitmask: Layout) -> None:
    if vocab_size > 32 * bitmask.width:
        raise ValueError(
            f"vocab_size is {vocab_size}; expected at most {32 * bitmask.width}, "
            f"the bits in the bitmask's {bitmask.width} words"
        )


def check_reachable(argument: str, place: Device | None, logits: Device) -> None:
    if place not in (None, HOST, logits):
        expected = "the host" if logits == HOST else f"{logits} or the host"
        raise ValueError(f"{argument} is on {place} and logits on {logits}; expected {expected}")


def refuse_capture(spec: Spec) -> None:
    """A CUDA graph would hold what the host inputs are now, not what they are at each replay."""
    if spec.logits.library.is_capturing(spec.logits.device):
        raise RuntimeError(
            f"a CUDA graph would replay a stale copy of {' and '.join(spec.host_inputs)}, read "
            "from the host; pass arrays on the GPU, and change them in place between replays"
        )


def describe(
    logits: Array,
    bitmask: Array,
    vocab_size: int | None = None,
    vocab_offset: int = 0,
    indices: Device | None = None,
    bitmask_indices: Device | None = None,
    non_blocking: bool = False,
) -> Spec:
    logits_layout = rows_layout("logits", logits, tuple(NEGATIVE_INFINITY_BITS))
    mask_layout = bitmask_layout(bitmask)
    check_reachable("bitmask", mask_layout.device, logits_layout.device)
    check_reachable("indices", indices, logits_layout.device)
    check_reachable("bitmask_indices", bitmask_indices, logits_layout.device)
    columns = logits_layout.width
    if vocab_size is not None:
        check_vocab_size(vocab_size, mask_layout)
        columns = max(0, min(columns, vocab_size - vocab_offset))
    return Spec(
        logits_layout, mask_layout, columns, vocab_offset, indices, bitmask_indices, non_blocking
    )


def most_distinct_rows(layout: Layout) -> int:
    """How many rows these strides can hold before two elements share a byte."""
    size, width = layout.itemsize, layout.width
    row_step, column_step = abs(layout.row_stride), abs(layout.column_stride)
    if width > 1 and column_step < size:
        return 0
    if width == 0 or row_step >= (width - 1) * column_step + size:
        return sys.maxsize
    if row_step < size:
        return 1
    if row_step % size == column_step % size == 0:
        common = math.gcd(row_step, column_step)
        return column_step // common if row_step // common < width else sys.maxsize
    # Packed records: find the first row that starts within an element of some column.
    starts = np.arange(1, width, dtype=np.int64) * column_step
    rows = np.maximum((starts - size) // row_step + 1, 1)
    return int(rows[rows * row_step < starts + size].min(initial=sys.maxsize))
