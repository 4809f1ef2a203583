"""Brings host bitmasks and index lists to an NVIDIA GPU without waiting for queued work.

Kernels read bitmasks straight from pinned memory, so only the words that they use cross the bus.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from ctypes import c_void_p, memmove
from dataclasses import replace

import numpy as np

from maskops.arrays import numpy_rows
from maskops.backends import cuda_driver as driver
from maskops.backends.operands import (
    NO_INDEX,
    IndexOperands,
    Operands,
    Run,
    device_index_operands,
    layout_operands,
)
from maskops.backends.pinned_pool import Slot, pool_of
from maskops.bitmask import word_count
from maskops.layout import HOST, Array
from maskops.rows import DeviceIndex, Index, Selection
from maskops.spec import Spec, refuse_capture

_LARGE_BYTES = 2**18
"""From this size an idle stream takes a bitmask sooner than we could copy it."""

_INLINE_BYTES = 2**16
"""Up to this size the driver puts pageable data into its queue, and does not wait."""

_captured_bitmasks: dict[int, Array] = {}
"""A graph may read these at any later time."""


class StagedFeed:
    """A `Feed` for calls with inputs on the host."""

    def __init__(self, spec: Spec, reads_every_row: bool) -> None:
        device, bitmask = spec.logits.device, spec.bitmask
        self._spec, self._reads_every_row = spec, reads_every_row
        self._gpu, self._pool = driver.gpu(device.ordinal), pool_of(device.ordinal)
        self._current_stream = spec.logits.library.stream_getter(device)
        self._layout = layout_operands(spec)
        self._staged_layout = layout_operands(
            replace(spec, bitmask=bitmask.contiguous(bitmask.width))
        )
        self._row_bytes = 4 * bitmask.width
        self._is_on_host = bitmask.device == HOST
        self._is_readable = bitmask.column_stride == 4 and bitmask.row_stride % 4 == 0
        self._without_indices = NO_INDEX + NO_INDEX + self._layout
        tokens = spec.vocab_offset + spec.columns
        self._used_words = range(bitmask.width)[spec.vocab_offset // 32 : word_count(tokens)]

    def __call__(self, run: Run, logits: Array, bitmask: Array, selection: Selection) -> None:
        spec, stream = self._spec, self._current_stream()
        logits_address = spec.logits.library.address(logits)
        address = spec.bitmask.library.address(bitmask)
        if not self._is_on_host:
            self._run_staged(run, stream, logits_address, address, None, selection)
        elif not (spec.non_blocking and (pinned := self._pinned(address))):
            refuse_capture(spec)
            self._run_staged(run, stream, logits_address, address, bitmask, selection)
        else:
            if spec.indices or spec.bitmask_indices:
                self._run_staged(run, stream, logits_address, pinned, None, selection)
            else:
                run(stream, (logits_address, pinned, *selection[:3], *self._without_indices))
            if spec.logits.library.is_capturing(spec.logits.device):
                _captured_bitmasks[address] = bitmask
            else:
                self._pool.hold(bitmask, address, stream)

    def _pinned(self, address: int) -> int:
        """Where a kernel can read this host bitmask in place, or 0."""
        return driver.pinned_address(address) if self._is_readable and address % 4 == 0 else 0

    def _run_staged(
        self, run: Run, stream: int, logits: int, address: int, to_take: Array | None,
        selection: Selection,
    ) -> None:  # fmt: skip
        """Takes the index lists and, if given, the host bitmask at `address`, before returning."""
        if not self._gpu.is_current():
            with self._gpu.made_current():
                self._run_staged(run, stream, logits, address, to_take, selection)
            return
        handle, layout, waits = c_void_p(stream), self._layout, False
        slots: list[Slot] = []
        try:
            if to_take is not None:
                is_large = selection.entries * self._row_bytes >= _LARGE_BYTES
                is_idle = is_large and driver.is_done("cuStreamQuery", handle)
                if is_idle and (pinned := self._pinned(address)):
                    address, waits = pinned, True
                else:
                    layout = self._staged_layout
                    used, selection = _compacted(selection)
                    slots.append(self._pool.take(selection.bitmask_rows * self._row_bytes))
                    idle_stream = handle if is_idle else None
                    address = self._copy(to_take, address, used, slots[0], idle_stream)
            is_listed = selection.rows is not None and selection.is_checked
            if is_listed and selection.entries <= 2 and not self._reads_every_row:
                run(stream, _as_strided_rows(logits, address, selection, layout))
            else:
                indices = self._indices(selection, handle, slots)
                run(stream, (logits, address, *selection[:3], *indices, *layout))
        finally:
            for slot in slots:
                self._pool.release(slot, handle)
        if waits:  # The stream was idle, so this waits for our own kernel alone.
            driver.call("cuStreamSynchronize", handle)

    def _copy(
        self, bitmask: Array, address: int, rows: Sequence[int], slot: Slot,
        idle_stream: c_void_p | None,
    ) -> int:  # fmt: skip
        """Copies the used words of these rows into the slot, and gives its address on the GPU."""
        source, row_bytes, used = self._spec.bitmask, self._row_bytes, self._used_words
        start, size = 4 * used.start, 4 * len(used)
        if source.column_stride != 4:
            staged = np.ndarray((len(rows), source.width), np.uint32, slot.pinned_bytes)
            columns = slice(used.start, used.stop)
            staged[:, columns] = numpy_rows(bitmask)[rows, columns]
        elif isinstance(rows, range) and source.row_stride == row_bytes < 2 * size:
            # The driver overlaps its own copy with the transfer. A misaligned bitmask may be
            # pinned, and that it would read later.
            if idle_stream is not None and address % 4 == 0:
                slot.upload(address, len(rows) * row_bytes, idle_stream)
                return slot.device
            memmove(slot.pinned, address, len(rows) * row_bytes)
        else:
            target, address, stride = slot.pinned + start, address + start, source.row_stride
            for place, row in enumerate(rows):
                memmove(target + place * row_bytes, address + row * stride, size)
        return slot.pinned_on_gpu

    def _indices(
        self, selection: Selection, stream: c_void_p, slots: list[Slot]
    ) -> tuple[int, ...]:
        """Every block reads its index, so lists go to device memory; in place they cost 8 us."""
        rows, mask_rows = selection.rows, selection.mask_rows
        if rows is None and mask_rows is None:
            return NO_INDEX + NO_INDEX
        listed = array("q", rows if isinstance(rows, list) else ())
        second = 8 * len(listed)
        listed.extend(mask_rows if isinstance(mask_rows, list) else ())
        address = 0
        if listed:
            source, size = listed.buffer_info()[0], 8 * len(listed)
            slot = self._pool.take(size)
            slots.append(slot)
            if size > _INLINE_BYTES:
                memmove(slot.pinned, source, size)
                source = slot.pinned
            slot.upload(source, size, stream)
            address = slot.device
        return _index_operands(rows, address) + _index_operands(mask_rows, address + second)


def _compacted(selection: Selection) -> tuple[Sequence[int], Selection]:
    """The bitmask rows in use, and the selection over a bitmask that holds just those."""
    entries, logits_rows, bitmask_rows, rows, mask_rows = selection
    if rows is None or not selection.is_checked:
        return range(bitmask_rows), selection
    used, places = selection.pairs()[1], list(range(entries))
    if mask_rows is not None:
        place_of: dict[int, int] = {}
        places = [place_of.setdefault(row, len(place_of)) for row in used]
        used = list(place_of)
    return used, Selection(entries, logits_rows, len(used), rows, places)


def _as_strided_rows(
    logits: int, bitmask: int, selection: Selection, layout: tuple[int, ...]
) -> Operands:
    """Any two rows are evenly spaced, so they need no index list and no upload."""
    row_stride, column_stride, columns, mask_row_stride, *rest = layout
    (rows, mask_rows), entries = selection.pairs(), selection.entries
    return (
        logits + rows[0] * row_stride, bitmask + mask_rows[0] * mask_row_stride,
        entries, entries, entries, *NO_INDEX, *NO_INDEX,
        (rows[-1] - rows[0]) * row_stride, column_stride, columns,
        (mask_rows[-1] - mask_rows[0]) * mask_row_stride, *rest,
    )  # fmt: skip


def _index_operands(index: Index, staged_address: int) -> IndexOperands:
    if isinstance(index, DeviceIndex):
        return device_index_operands(index)
    return (staged_address, 8, 8) if index else NO_INDEX
