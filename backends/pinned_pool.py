"""Reusable staging buffers, each busy until its stream has passed an event."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict, deque
from ctypes import c_size_t, c_void_p
from functools import cache, cached_property

from maskops.backends import cuda_driver as driver

_SMALLEST = 4096
_MOST_HELD = 4
_PORTABLE_AND_MAPPED = 3
_NO_TIMING = 2


class Slot:
    """Its memory is allocated on first use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.event = driver.create("cuEventCreate", _NO_TIMING)
        self.stream: int | None = None
        self.keeps_alive: object = None

    @cached_property
    def pinned(self) -> int:
        return driver.create("cuMemHostAlloc", c_size_t(self.size), _PORTABLE_AND_MAPPED).value or 0

    @cached_property
    def pinned_on_gpu(self) -> int:
        return driver.create("cuMemHostGetDevicePointer_v2", c_void_p(self.pinned), 0).value or 0

    @cached_property
    def pinned_bytes(self) -> memoryview:
        return memoryview((ctypes.c_char * self.size).from_address(self.pinned)).cast("B")

    @cached_property
    def device(self) -> int:
        return driver.create("cuMemAlloc_v2", c_size_t(self.size)).value or 0

    def upload(self, host_address: int, size: int, stream: c_void_p) -> None:
        target, source = c_void_p(self.device), c_void_p(host_address)
        driver.call("cuMemcpyHtoDAsync_v2", target, source, c_size_t(size), stream)


class Pool:
    """Grows instead of waiting, and never frees, since freeing pinned memory stalls the GPU."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._held: defaultdict[int, dict[int, object]] = defaultdict(dict)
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

    def hold(self, array: object, address: int, stream: int) -> None:
        """Keeps an array alive until the stream has done its work so far, and a little longer.

        An event costs as much as a launch, so one serves several arrays, and a buffer that comes
        back at every step needs none.
        """
        with self._lock:
            held = self._held[stream]
            held[address] = array
            if len(held) <= _MOST_HELD:
                return
            del self._held[stream]
        with self._gpu.made_current():
            self.release(self.take(0), c_void_p(stream), keep_alive=held)


@cache
def pool_of(ordinal: int) -> Pool:
    return Pool(driver.gpu(ordinal))
