"""Copies the rows and words of a host bitmask that a call uses into a staging slot."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from ctypes import c_char, c_void_p, memmove

import numpy as np

from maskops import state
from maskops.arrays import numpy_rows
from maskops.backends.pinned_pool import Slot
from maskops.bitmask import word_count
from maskops.layout import HOST, Array
from maskops.rows import Selection
from maskops.spec import Spec

_MANY_ROWS = 48
_THREADED_BYTES = 3 * 2**18
"""One core copies far more slowly than the bus. From this size, waking more of them pays."""

_Unbounded = c_char * sys.maxsize


class HostCopier:
    """A copy keeps each word's column, and its rows lie side by side."""

    def __init__(self, spec: Spec) -> None:
        self._source, self._library = spec.bitmask, spec.logits.library
        words = range(spec.bitmask.width)
        used = words[spec.vocab_offset // 32 : word_count(spec.vocab_offset + spec.columns)]
        self._columns = slice(used.start, used.stop)
        self._row_bytes, self._used_bytes = 4 * len(words), 4 * len(used)

    def suits_torch(self, selection: Selection) -> bool:
        """Whether torch's loop or its threads repay the cost of wrapping the slot in a tensor."""
        if self._library.name != "torch" or state.has_forked:  # OpenMP hangs in a forked child.
            return False
        if isinstance(selection.rows, list) and selection.entries >= _MANY_ROWS:
            return self._used_bytes > 0  # torch cannot wrap an empty buffer.
        is_large = selection.entries * self._used_bytes >= _THREADED_BYTES
        return is_large and self._library.module.get_num_threads() > 1

    def copy_with_torch(self, bitmask: Array, rows: Sequence[int], slot: Slot) -> int:
        """Gives the copy's address on the GPU."""
        torch, width = self._library.module, self._source.width
        source = self._library.adopt(bitmask, HOST).view(torch.int32)
        source = source if source.ndim == 2 else source[None]
        staged = torch.frombuffer(slot.pinned_bytes, dtype=torch.int32, count=len(rows) * width)
        staged = staged.view(-1, width)
        if self._used_bytes < self._row_bytes:
            source, staged = source[:, self._columns], staged[:, self._columns]
        if isinstance(rows, range):
            staged.copy_(source)
        else:
            index = torch.frombuffer(array("q", rows), dtype=torch.int64)
            torch.index_select(source, 0, index, out=staged)
        return slot.pinned_on_gpu

    def copy(
        self, bitmask: Array, address: int, rows: Sequence[int], places: Sequence[int], slot: Slot,
        idle_stream: c_void_p | None,
    ) -> int:  # fmt: skip
        """Puts each row at its place, and gives the copy's address on the GPU."""
        source, row_bytes, size = self._source, self._row_bytes, self._used_bytes
        if source.column_stride != 4 or source.row_stride < 0:
            shape = max(places, default=-1) + 1, source.width
            staged = np.ndarray(shape, np.uint32, slot.pinned_bytes)
            staged[places, self._columns] = numpy_rows(bitmask)[rows, self._columns]
        elif isinstance(rows, range) and source.row_stride == row_bytes < 2 * size:
            # The driver overlaps its own copy with the transfer. A misaligned bitmask may be
            # pinned, and that it would read later.
            if idle_stream is not None and address % 4 == 0:
                slot.upload(address, len(rows) * row_bytes, idle_stream)
                return slot.device
            memmove(slot.pinned, address, len(rows) * row_bytes)
        else:
            # A slice assignment costs less than half of a call to memmove.
            start, stride = 4 * self._columns.start, source.row_stride
            memory = memoryview(_Unbounded.from_address(address + start)).cast("B")
            target = slot.pinned_bytes[start:]
            for place, row in zip(places, rows, strict=True):
                to, at = place * row_bytes, row * stride
                target[to : to + size] = memory[at : at + size]
        return slot.pinned_on_gpu
