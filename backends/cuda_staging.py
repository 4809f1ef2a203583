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

MODE = "pageable"

_captured_bitmasks: dict[int, Array] = {}
"""A graph may read these at any later time."""


class StagedFeed:
    """A `Feed` for calls with inputs on the host."""

    def __init__(self, spec: Spec) -> None:
        device, bitmask = spec.logits.device, spec.bitmask
        self._spec = spec
        self._gpu, self._pool = driver.gpu(device.ordinal), pool_of(device.ordinal)
        self._current_stream = spec.logits.library.stream_getter(device)
        self._layout = layout_operands(spec)
        self._staged_layout = layout_operands(
            replace(spec, bitmask=bitmask.contiguous(bitmask.width))
        )
        self._row_bytes = 4 * bitmask.width
        self._is_on_host = bitmask.device == HOST
        self._is_readable = bitmask.column_stride == 4 and bitmask.row_stride % 4 == 0
        self._used_words = slice(
            spec.vocab_offset // 32, word_count(spec.vocab_offset + spec.columns)
        )
        self._is_one_block = (
            bitmask.column_stride == 4
            and bitmask.row_stride in (self._row_bytes, 0)
            and 2 * spec.columns >= 32 * bitmask.width  # A shard copies its own words alone.
        )

    def __call__(self, run: Run, logits: Array, bitmask: Array, selection: Selection) -> None:
        if not self._gpu.is_current():
            with self._gpu.made_current():
                self(run, logits, bitmask, selection)
            return
        spec, stream = self._spec, self._current_stream()
        handle, layout = c_void_p(stream), self._layout
        address = host_address = spec.bitmask.library.address(bitmask)
        slots: list[Slot] = []
        is_read_later = waits = False
        try:
            if self._is_on_host:
                is_large = selection.entries * self._row_bytes >= _LARGE_BYTES
                may_stay = (
                    (spec.non_blocking or is_large) and self._is_readable and address % 4 == 0
                )
                address = driver.pinned_address(address) if may_stay else 0
                is_read_later = spec.non_blocking and address != 0
                if not is_read_later:
                    refuse_capture(spec)
                    is_idle = is_large and driver.is_done("cuStreamQuery", handle)
                    waits = is_idle and address != 0
                    if not waits:
                        layout = self._staged_layout
                        address, selection = self._stage(
                            bitmask, host_address, selection, handle if is_idle else None, slots
                        )
            indices = self._indices(selection.rows, selection.mask_rows, handle, slots)
            arrays = spec.logits.library.address(logits), address
            run(stream, arrays + selection[:3] + indices + layout)
        finally:
            for slot in slots:
                self._pool.release(slot, handle)
        if waits:  # The stream was idle, so this waits for our own kernel alone.
            driver.call("cuStreamSynchronize", handle)
        elif is_read_later and spec.logits.library.is_capturing(spec.logits.device):
            _captured_bitmasks[address] = bitmask
        elif is_read_later:
            self._pool.release(self._pool.take(0), handle, keep_alive=bitmask)

    def _stage(
        self, bitmask: Array, address: int, selection: Selection, idle_stream: c_void_p | None,
        slots: list[Slot],
    ) -> tuple[int, Selection]:  # fmt: skip
        """Copies the rows in use; gives their address on the GPU, and the selection to match."""
        entries, logits_rows, bitmask_rows, rows, mask_rows = selection
        used: Sequence[int] | None = None
        if rows is not None and selection.is_checked:
            used, places = selection.pairs()[1], list(range(entries))
            if mask_rows is not None:
                place_of: dict[int, int] = {}
                places = [place_of.setdefault(row, len(place_of)) for row in used]
                used = list(place_of)
            bitmask_rows = len(used)
            selection = Selection(entries, logits_rows, bitmask_rows, rows, places)
        size = bitmask_rows * self._row_bytes
        slot = self._pool.take(size)
        slots.append(slot)
        source = self._spec.bitmask
        if used is None and self._is_one_block and (source.row_stride or bitmask_rows == 1):
            if idle_stream is not None:  # The driver overlaps its own copy with the transfer.
                slot.upload(address, size, idle_stream)
                return slot.device, selection
            memmove(slot.pinned, address, size)
            return slot.pinned_on_gpu, selection
        staged = np.ndarray((bitmask_rows, source.width), np.uint32, slot.pinned_bytes)
        staged, words = staged[:, self._used_words], numpy_rows(bitmask)[:, self._used_words]
        if used is None:
            staged[:] = words
        for place, row in enumerate(used or ()):
            staged[place] = words[row]
        return slot.pinned_on_gpu, selection

    def _indices(
        self, rows: Index, mask_rows: Index, stream: c_void_p, slots: list[Slot]
    ) -> tuple[int, ...]:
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
            if MODE == "pageable":
                slot.upload(source, size, stream)
                address = slot.device
            else:
                memmove(slot.pinned, source, size)
                address = slot.pinned_on_gpu
                if MODE == "dma":
                    slot.upload(slot.pinned, size, stream)
                    address = slot.device
        return _index_operands(rows, address) + _index_operands(mask_rows, address + second)


def _index_operands(index: Index, staged_address: int) -> IndexOperands:
    if isinstance(index, DeviceIndex):
        return device_index_operands(index)
    return (staged_address, 8, 8) if index else NO_INDEX
