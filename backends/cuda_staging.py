"""Brings host bitmasks and index lists to an NVIDIA GPU without waiting for its stream.

Kernels read bitmasks straight from pinned memory, so only the words that they use cross the bus.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import replace

import numpy as np

from maskops.arrays import numpy_rows
from maskops.backends import cuda_driver as driver
from maskops.backends.operands import NO_INDEX, Run, device_index_operands, layout_operands
from maskops.backends.pinned_pool import Slot, pool_of
from maskops.bitmask import word_count
from maskops.layout import HOST, Array
from maskops.rows import DeviceIndex, Index, Selection
from maskops.spec import Spec, refuse_capture

_PIECE_BYTES = 2**19
"""The GPU masks one piece of a large bitmask while the host copies the next."""

_WAIT_BYTES = 2**18
"""From this size the bus reads a pinned bitmask sooner than the host could copy it."""

_captured_bitmasks: dict[int, Array] = {}
"""A graph may read these at any later time."""


class StagedFeed:
    """A `Feed` for calls with inputs on the host."""

    def __init__(self, spec: Spec, *, in_pieces: bool) -> None:
        logits, bitmask = spec.logits, spec.bitmask
        self._spec = spec
        self._gpu, self._pool = driver.gpu(logits.device.ordinal), pool_of(logits.device.ordinal)
        self._current_stream = logits.library.stream_getter(logits.device)
        self._layout = layout_operands(spec)
        self._may_read_in_place = bitmask.column_stride == 4 and bitmask.row_stride % 4 == 0
        # Rows start on 128 bytes, the size in which the bus reads best.
        staged = bitmask.contiguous(bitmask.width)
        staged = staged._replace(row_stride=-(-max(4, staged.row_stride) // 128) * 128)
        self._staged_layout = layout_operands(replace(spec, bitmask=staged))
        self._row_bytes = staged.row_stride
        self._used_words = slice(
            min(bitmask.width, spec.vocab_offset // 32),
            min(bitmask.width, word_count(spec.vocab_offset + spec.columns)),
        )
        self._piece_rows = -(-_PIECE_BYTES // self._row_bytes) if in_pieces else None

    def __call__(self, run: Run, logits: Array, bitmask: Array, selection: Selection) -> None:
        if not self._gpu.is_current():
            with self._gpu.made_current():
                return self(run, logits, bitmask, selection)
        spec, stream = self._spec, c_void_p(self._current_stream())
        address = spec.bitmask.library.address(bitmask)
        is_on_host, waits = spec.bitmask.device == HOST, False
        is_capturing = is_on_host and driver.is_capturing(stream)
        if is_on_host:
            if not (spec.non_blocking or is_capturing):
                is_large = selection.entries * self._row_bytes >= _WAIT_BYTES
                waits = is_large and driver.is_done("cuStreamQuery", stream)
            in_place = (spec.non_blocking or waits) and self._may_read_in_place and address % 4 == 0
            address = driver.pinned_address(address) if in_place else 0
        if is_capturing:
            if not address:
                refuse_capture(spec)
            _captured_bitmasks[address] = bitmask

        slots: list[Slot] = []
        try:
            logits_address = spec.logits.library.address(logits)
            if is_on_host and not address:
                self._copy_and_run(run, stream, logits_address, bitmask, selection, slots)
                return None
            indices = self._indices(selection.rows, selection.mask_rows, stream, slots)
            run(
                stream.value or 0,
                (logits_address, address, *selection[:3], *indices, *self._layout),
            )
            if waits:  # The stream was idle, so this waits for our kernel alone.
                driver.call("cuStreamSynchronize", stream)
            elif is_on_host and not is_capturing:
                self._pool.release(self._pool.take(0), stream, keep_alive=bitmask)
        finally:
            for slot in slots:
                self._pool.release(slot, stream)
        return None

    def _copy_and_run(
        self, run: Run, stream: c_void_p, logits: int, bitmask: Array, selection: Selection,
        slots: list[Slot],
    ) -> None:  # fmt: skip
        entries, logits_rows, bitmask_rows, rows, mask_rows = selection
        sources: Sequence[int] = range(bitmask_rows)
        places: list[int] = []
        if rows is not None and selection.is_checked:
            place_of: dict[int, int] = {}
            places = [place_of.setdefault(row, len(place_of)) for row in selection.pairs()[1]]
            sources, mask_rows = list(place_of), places
        slot = self._pool.take(len(sources) * self._row_bytes)
        slots.append(slot)
        staged = np.ndarray((len(sources), self._row_bytes // 4), np.uint32, slot.bytes)
        staged, words = staged[:, self._used_words], numpy_rows(bitmask)[:, self._used_words]
        indices = self._indices(rows, mask_rows, stream, slots)

        def launch(*operands: int) -> None:
            run(stream.value or 0, (*operands, *self._staged_layout))

        if not (self._piece_rows and selection.is_checked):
            _copy_rows(staged, words, sources, 0, len(sources))
            launch(logits, slot.address, entries, logits_rows, len(sources), *indices)
            return
        copied = 0
        for start in range(0, entries, self._piece_rows):
            count = min(self._piece_rows, entries - start)
            needed = (
                max(copied, max(places[start : start + count]) + 1) if places else start + count
            )
            _copy_rows(staged, words, sources, copied, needed)
            copied = needed
            if places:
                later = (indices[0] + 8 * start, 8, 8, indices[3] + 8 * start, 8, 8)
                launch(logits, slot.address, count, logits_rows, len(sources), *later)
            else:
                first_row = logits + start * self._spec.logits.row_stride
                first_mask = slot.address + start * self._row_bytes
                launch(first_row, first_mask, count, count, count, *indices)

    def _indices(
        self, rows: Index, mask_rows: Index, stream: c_void_p, slots: list[Slot]
    ) -> tuple[int, ...]:
        """Every block reads its index, so lists are copied to the device, not read in place."""
        listed = [index for index in (rows, mask_rows) if isinstance(index, list) and index]
        address = 0
        if listed:
            values = listed[0] + listed[1] if len(listed) == 2 else listed[0]
            size = 8 * len(values)
            slot = self._pool.take(size)
            slots.append(slot)
            np.ndarray(len(values), np.int64, slot.bytes)[:] = values
            driver.call("cuMemcpyHtoDAsync_v2", slot.twin, slot.host, c_size_t(size), stream)
            address = slot.twin.value or 0
        operands: tuple[int, ...] = ()
        for index in (rows, mask_rows):
            if isinstance(index, DeviceIndex):
                operands += device_index_operands(index)
            elif index:
                operands += (address, 8, 8)
                address += 8 * len(index)
            else:
                operands += NO_INDEX
        return operands


def _copy_rows(staged: Array, words: Array, sources: Sequence[int], start: int, stop: int) -> None:
    if isinstance(sources, range):
        staged[start:stop] = words[start:stop]
    else:
        for place in range(start, stop):
            staged[place] = words[sources[place]]
