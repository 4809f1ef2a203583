"""Turns a call into the integers that address-based kernels take. Strides are in bytes."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from typing import TypeAlias

from maskops.layout import Array
from maskops.rows import DeviceIndex, Index, Selection
from maskops.spec import Spec

IndexOperands: TypeAlias = tuple[int, int, int]
"""An index array's address, stride and item size; address 0 means that there is none. With no
array at all, a masking kernel skips each entry whose bit is set in the stride of `rows`."""

NO_INDEX: IndexOperands = (0, 0, 0)

Operands: TypeAlias = tuple[int, ...]
"""What every GPU kernel takes first: logits, bitmask, entries, logits_rows, bitmask_rows, the
`IndexOperands` of rows and of mask_rows, and the `layout_operands`."""

Run: TypeAlias = Callable[[int, Operands], None]
"""Launches kernels, given a stream and the operands."""

Feed: TypeAlias = Callable[[Run, Array, Array, Selection], None]
"""Brings the logits, bitmask and selection within the kernel's reach, and runs it on them."""


def packed(arguments: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(arguments)}q", *arguments)


def unpacked(arguments: bytes) -> list[int]:
    return memoryview(arguments).cast("q").tolist()


def layout_operands(spec: Spec) -> tuple[int, ...]:
    logits, bitmask = spec.logits, spec.bitmask
    return (
        logits.row_stride,
        logits.column_stride,
        spec.columns,
        bitmask.row_stride,
        bitmask.column_stride,
        bitmask.width,
        spec.vocab_offset,
    )


def device_index_operands(index: DeviceIndex) -> IndexOperands:
    layout = index.layout
    return layout.library.address(index.array), layout.column_stride, layout.itemsize


def direct_feed(spec: Spec) -> Feed:
    """For inputs that already live where the kernel runs."""
    logits_address, bitmask_address = spec.logits.library.address, spec.bitmask.library.address
    current_stream = spec.logits.library.stream_getter(spec.logits.device)
    layout = layout_operands(spec)

    def feed(run: Run, logits: Array, bitmask: Array, selection: Selection) -> None:
        buffers: list[array[int]] = []
        indices = _index(selection.rows, buffers) + _index(selection.mask_rows, buffers)
        arrays = logits_address(logits), bitmask_address(bitmask)
        run(current_stream(), arrays + selection[:3] + indices + layout)

    return feed


def _index(index: Index, buffers: list[array[int]]) -> IndexOperands:
    if isinstance(index, DeviceIndex):
        return device_index_operands(index)
    if not index:
        return NO_INDEX
    buffers.append(array("q", index))
    return buffers[-1].buffer_info()[0], 8, 8
