"""Brings host bitmasks and index lists to an NVIDIA GPU without waiting for queued work.

Kernels read bitmasks straight from pinned memory, so only the words that they use cross the bus.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from ctypes import c_void_p, memmove
from dataclasses import replace

from maskops.backends import cuda_driver as driver
from maskops.backends.host_copy import HostCopier
from maskops.backends.operands import (
    NO_INDEX,
    IndexOperands,
    Run,
    device_index_operands,
    layout_operands,
)
from maskops.backends.pinned_pool import Slot, pool_of
from maskops.backends.row_grid import RowGrid, row_grid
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
        self._spec = spec
        self._fits_grids = HOST in (spec.indices, spec.bitmask_indices) and not reads_every_row
        # Planning has already refused to capture a list.
        self._may_be_captured = HOST not in (spec.indices, spec.bitmask_indices)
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
        self._copier = HostCopier(spec)

    def __call__(self, run: Run, logits: Array, bitmask: Array, selection: Selection) -> None:
        spec, stream = self._spec, self._current_stream()
        logits_address = spec.logits.library.address(logits)
        address = readable = spec.bitmask.library.address(bitmask)
        grid = row_grid(selection) if self._fits_grids else None
        if self._is_on_host and not (spec.non_blocking and (readable := self._pinned(address))):
            if self._may_be_captured:
                refuse_capture(spec)
            self._run_staged(run, stream, logits_address, address, bitmask, selection, grid)
            return
        if grid:
            run(stream, grid.operands(logits_address, readable, self._layout))
        elif spec.indices or spec.bitmask_indices:
            self._run_staged(run, stream, logits_address, readable, None, selection, None)
        else:
            run(stream, (logits_address, readable, *selection[:3], *self._without_indices))
        if not self._is_on_host:
            return
        if self._may_be_captured and spec.logits.library.is_capturing(spec.logits.device):
            _captured_bitmasks[address] = bitmask
        else:
            self._pool.hold(bitmask, address, stream)

    def _pinned(self, address: int) -> int:
        """Where a kernel can read this host bitmask in place, or 0."""
        return driver.pinned_address(address) if self._is_readable and address % 4 == 0 else 0

    def _run_staged(
        self, run: Run, stream: int, logits: int, address: int, to_take: Array | None,
        selection: Selection, grid: RowGrid | None,
    ) -> None:  # fmt: skip
        """Takes the index lists and, if given, the host bitmask at `address`, before returning."""
        if not self._gpu.is_current():
            with self._gpu.made_current():
                self._run_staged(run, stream, logits, address, to_take, selection, grid)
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
                    layout, copier = self._staged_layout, self._copier
                    by_torch = copier.suits_torch(selection)
                    grid = None if by_torch else grid  # torch cannot leave gaps in its copy.
                    rows, places, selection, grid = _compacted(selection, grid)
                    slots.append(self._pool.take(selection.bitmask_rows * self._row_bytes))
                    if by_torch:
                        address = copier.copy_with_torch(to_take, rows, slots[0])
                    else:
                        idle_stream = handle if is_idle else None
                        address = copier.copy(to_take, address, rows, places, slots[0], idle_stream)
            if grid:
                run(stream, grid.operands(logits, address, layout))
            else:
                indices = self._indices(selection, handle, slots)
                run(stream, (logits, address, *selection[:3], *indices, *layout))
        finally:
            for slot in slots:
                self._pool.release(slot, handle)
        if waits:  # The stream was idle, so this waits for our own kernel alone.
            driver.call("cuStreamSynchronize", handle)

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


def _compacted(
    selection: Selection, grid: RowGrid | None
) -> tuple[Sequence[int], Sequence[int], Selection, RowGrid | None]:
    """The bitmask rows in use, their places in a copy, and the same call on that copy."""
    entries, logits_rows, bitmask_rows, rows, mask_rows = selection
    if rows is None or not selection.is_checked:
        return range(bitmask_rows), range(bitmask_rows), selection, None
    used = selection.pairs()[1]
    if grid:
        selection = Selection(entries, logits_rows, grid.size, rows, grid.places)
        return used, grid.places, selection, grid._replace(mask_first=0, mask_step=1)
    places = list(range(entries))
    if mask_rows is not None:
        place_of: dict[int, int] = {}
        places = [place_of.setdefault(row, len(place_of)) for row in used]
        used = list(place_of)
    return used, range(len(used)), Selection(entries, logits_rows, len(used), rows, places), None


def _index_operands(index: Index, staged_address: int) -> IndexOperands:
    if isinstance(index, DeviceIndex):
        return device_index_operands(index)
    return (staged_address, 8, 8) if index else NO_INDEX
