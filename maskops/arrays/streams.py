"""Uploads and lifetimes on one GPU, through the array library's allocators, streams and events."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from maskops.arrays.library import Array, Device
from maskops.runtime.cuda_driver import HostWork

_MOST_UNRECORDED = 4


class Streams(ABC):
    """Call the methods inside `with streams.host_work():`, and not in a capture."""

    pinned_library: str
    """The library whose arrays `pinned_copy` gives."""

    def __init__(self, device: Device, current_handle: Callable[[], int]) -> None:
        self.host_work: Callable[[], Any] = (
            partial(HostWork, device.ordinal) if device.kind == "cuda" else nullcontext
        )
        self._current_handle, self._lock = current_handle, threading.Lock()
        self._kept: deque[tuple[Callable[[], bool], object]] = deque()
        self._unrecorded: defaultdict[tuple[int, int], dict[int, Array]] = defaultdict(dict)

    @abstractmethod
    def current(self) -> Any:
        """The library's object for the current stream."""

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether the current stream has finished all its work."""

    @abstractmethod
    def record(self) -> Callable[[], bool]:
        """Gives a test of whether the current stream has finished the work queued so far."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for the current stream."""

    def copies_with_threads(self) -> bool:
        """Whether several CPU threads share a large `pinned_copy`."""
        return False

    @abstractmethod
    def pinned_copy(
        self, array: Array, rows: list[int] | None = None, alone: bool = False
    ) -> Array:
        """A contiguous copy, in pinned memory, of a host array or of some of its rows.

        With `alone`, no other thread helps.
        """

    @abstractmethod
    def upload(self, array: Array, ahead: bool) -> Array:
        """A contiguous host array's copy on the GPU, for later work on the current stream.

        With `ahead` the copy starts at once, on a second stream, beside the queued work.
        """

    def keep_alive(self, arrays: object) -> None:
        """Holds arrays until the current stream has passed this point, and a later call sees so.

        An allocator does not know when a kernel reads its pinned or another library's memory.
        """
        entry = self.record(), arrays
        with self._lock:
            while self._kept and self._kept[0][0]():
                self._kept.popleft()
            self._kept.append(entry)

    def keep_small_alive(self, array: Array, address: int) -> None:
        """As `keep_alive`, for up to a few calls longer, and with no need for `host_work`.

        An event costs more than a launch, so one serves several arrays, and a buffer that comes
        back at every step needs none. Threads are told apart, as one handle can name a stream of
        each.
        """
        held = self._unrecorded[threading.get_ident(), self._current_handle()]
        held[address] = array
        if len(held) > _MOST_UNRECORDED:
            with self.host_work():
                self.keep_alive(list(held.values()))
            held.clear()
