"""Reusable pinned buffers, each busy until its stream has passed an event."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict, deque
from ctypes import c_size_t, c_void_p
from functools import cache, cached_property

import numpy as np

from maskops.backends import cuda_driver as driver

_SMALLEST = 4096
_PORTABLE_AND_MAPPED = 3
_NO_TIMING = 2


class Slot:
    def __init__(self, size: int) -> None:
        self.size = size
        self.event = driver.create("cuEventCreate", _NO_TIMING)
        self.stream: int | None = None
        self.keeps_alive: object = None
        self.host = driver.create("cuMemHostAlloc", c_size_t(size), _PORTABLE_AND_MAPPED)
        self.address = driver.pinned_address(self.host.value or 0)
        self.bytes = np.ctypeslib.as_array(
            (ctypes.c_uint8 * size).from_address(self.host.value or 0)
        )

    @cached_property
    def twin(self) -> c_void_p:
        """Device memory of the same size."""
        return driver.create("cuMemAlloc_v2", c_size_t(self.size))


class Pool:
    """Grows instead of waiting, and never frees, since freeing pinned memory stalls the GPU."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._oldest_first: defaultdict[int, deque[Slot]] = defaultdict(deque)

    def take(self, size: int) -> Slot:
        """The device's context has to be current, here and in `release`."""
        size = max(_SMALLEST, 1 << (size - 1).bit_length())
        busy_streams = set()
        with self._lock:
            slots = self._oldest_first[size]
            for place, slot in enumerate(slots):
                if slot.stream not in busy_streams:
                    if driver.is_done("cuEventQuery", slot.event):
                        del slots[place]
                        return slot
                    busy_streams.add(slot.stream)
        return Slot(size)

    def release(self, slot: Slot, stream: c_void_p, keep_alive: object = None) -> None:
        """The slot is free, and `keep_alive` may go, once the stream has done its work so far."""
        driver.call("cuEventRecord", slot.event, stream)
        slot.stream, slot.keeps_alive = stream.value, keep_alive
        with self._lock:
            self._oldest_first[slot.size].append(slot)


@cache
def pool_of(ordinal: int) -> Pool:
    return Pool()
