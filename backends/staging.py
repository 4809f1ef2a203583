"""Brings bitmasks and index lists within a kernel's reach, without waiting for queued work.

Engines call while the model still runs, so a host bitmask is uploaded at once on a second stream,
and is there by the time the kernel starts. On an idle stream there is nothing to hide the upload
behind, and a tiny bitmask is not worth one. The kernel then reads pinned memory in place.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from maskops.arrays.library import HOST, Array, as_rows
from maskops.arrays.lookup import adopted, layout_of, library_named
from maskops.backends.arguments import lists_fit_arguments
from maskops.contract.selection import DeviceIndex, Index, Selection
from maskops.contract.spec import Spec, refuse_capture
from maskops.runtime.cuda_driver import pinned_bytes_from

Launch: TypeAlias = Callable[..., Any]
"""Takes the logits, the bitmask, the selection and whatever else its operation needs."""

_TINY_BYTES = 2**15
"""Up to this size, reading over the bus costs the GPU about 2 us."""

_LARGE_BYTES = 2**18
"""From this size an idle GPU takes a bitmask sooner than the CPU could copy it."""

_THREADED_BYTES = 2**22
"""Behind a busy stream a smaller copy is hidden anyway, and threads can only hurt: on a loaded
host, they wait milliseconds for the one that has no core."""

_SPARSE = 4
"""A bitmask of which fewer than one row in this many is used is not uploaded whole."""

_captured_bitmasks: dict[int, Array] = {}
"""A CUDA graph may read these at any later time."""


def staged(spec: Spec, prepare: Callable[[Spec], Launch], takes_addresses: bool = True) -> Launch:
    """Wraps the launches that `prepare` makes, which take only inputs that are within reach.

    A kernel that `takes_addresses` can also read pinned memory, another library's arrays, and
    lists that fit its arguments.
    """
    library, device = spec.logits.library, spec.logits.device
    is_at_hand = spec.bitmask.device == device and spec.bitmask.library is library
    if (
        is_at_hand
        and not spec.has_foreign_inputs
        and HOST not in (spec.indices, spec.bitmask_indices)
    ):
        return prepare(spec)
    if device.is_gpu:
        return _GpuStaging(spec, prepare, takes_addresses).launch
    launch = prepare(spec)

    def launch_without_streams(
        logits: Array, bitmask: Array, selection: Selection, *rest: Any
    ) -> Any:
        if not takes_addresses:
            bitmask = library.adopt(bitmask, spec.bitmask, device)
        if not (takes_addresses and lists_fit_arguments(selection)):
            selection = _with_own_indices(selection, spec)
        return launch(logits, bitmask, selection, *rest)

    return launch_without_streams


class _GpuStaging:
    def __init__(
        self, spec: Spec, prepare: Callable[[Spec], Launch], takes_addresses: bool
    ) -> None:
        self._spec, self._library, self._device = spec, spec.logits.library, spec.logits.device
        self._streams, self._takes_addresses = self._library.streams(self._device), takes_addresses
        bitmask, packed = spec.bitmask, spec.bitmask.contiguous(spec.bitmask.width)
        self._row_bytes, self._is_on_host = packed.row_stride, bitmask.device == HOST
        self._has_only_lists = takes_addresses and not (self._is_on_host or spec.has_foreign_inputs)
        self._reads_pinned = takes_addresses and self._device.kind == "cuda"
        self._is_word_aligned = bitmask.column_stride == 4 and bitmask.row_stride % 4 == 0
        self._is_packed = bitmask.column_stride == 4 and bitmask.row_stride in (0, self._row_bytes)
        self._may_borrow_tiny = (
            self._is_on_host and spec.non_blocking and not spec.has_foreign_inputs
        )

        self._on_given = prepare(spec)
        if self._is_on_host:
            pinned = packed._replace(library=library_named(self._streams.pinned_library))
            self._on_pinned_copy = prepare(replace(spec, bitmask=pinned))
        if self._is_on_host or bitmask.library is not self._library:
            own = packed._replace(library=self._library, device=self._device)
            self._on_device_copy = prepare(replace(spec, bitmask=own))

    def launch(self, logits: Array, bitmask: Array, selection: Selection, *rest: Any) -> Any:
        if self._has_only_lists and lists_fit_arguments(selection):
            return self._on_given(logits, bitmask, selection, *rest)
        if self._library.is_capturing(self._device):
            return self._on_given(logits, self._captured(bitmask, selection), selection, *rest)
        is_tiny = min(selection[0], selection[2]) * self._row_bytes <= _TINY_BYTES
        if is_tiny and self._may_borrow_tiny and lists_fit_arguments(selection):
            address = self._spec.bitmask.library.address(bitmask)
            if self._is_pinned(bitmask, selection):
                result = self._on_given(logits, bitmask, selection, *rest)
                self._streams.keep_small_alive(bitmask, address)
                return result
        with self._streams.host_work():
            launch, words, borrowed, must_finish = self._on_given, bitmask, False, False
            if self._is_on_host:
                launch, words, selection, borrowed, must_finish = self._from_host(
                    bitmask, selection
                )
            elif self._spec.bitmask.library is not self._library:
                bitmask = adopted(bitmask, self._library, self._device)
                with self._library.using(self._device):
                    launch, words = self._on_device_copy, self._library.contiguous(bitmask)
            is_foreign = self._spec.has_foreign_inputs
            if is_foreign or not (self._takes_addresses and lists_fit_arguments(selection)):
                selection = _with_own_indices(selection, self._spec)
            try:
                return launch(logits, words, selection, *rest)
            finally:
                if must_finish:  # The stream was idle, so this waits for our own work alone.
                    self._streams.finish()
                elif is_foreign:
                    self._streams.keep_alive((bitmask, words, selection))
                elif borrowed and is_tiny and launch is self._on_pinned_copy:
                    self._streams.keep_small_alive(words, id(words))
                elif borrowed:
                    self._streams.keep_alive(words if launch is self._on_pinned_copy else bitmask)

    def _captured(self, bitmask: Array, selection: Selection) -> Array:
        if not self._is_on_host:
            return (
                bitmask if self._takes_addresses else adopted(bitmask, self._library, self._device)
            )
        if not (self._spec.non_blocking and self._is_pinned(bitmask, selection)):
            refuse_capture(self._spec)
        _captured_bitmasks[self._spec.bitmask.library.address(bitmask)] = bitmask
        return bitmask

    def _is_pinned(self, bitmask: Array, selection: Selection) -> bool:
        """Whether a kernel can read all of this host bitmask in place."""
        layout = self._spec.bitmask
        address = layout.library.address(bitmask)
        if not (self._reads_pinned and self._is_word_aligned and address % 4 == 0):
            return False
        start, stop = layout.byte_span(selection.bitmask_rows)
        return pinned_bytes_from(address + start) >= stop - start > 0

    def _from_host(
        self, bitmask: Array, selection: Selection
    ) -> tuple[Launch, Array, Selection, bool, bool]:
        """The launch, its bitmask and its selection; whether the GPU reads host memory that its
        allocator does not know about; and whether it has to finish before the call returns."""
        streams, (entries, _, rows, _, _) = self._streams, selection
        listed = selection.rows if selection.mask_rows is None else selection.mask_rows
        used_bytes = min(entries, rows) * self._row_bytes
        is_tiny = used_bytes <= _TINY_BYTES and self._reads_pinned
        is_idle = not is_tiny and streams.is_idle()
        # A sampler comes back to the same words, so it gains from an upload even then.
        in_place = is_tiny or (is_idle and self._reads_pinned and not self._spec.sampling)
        may_wait = is_idle and used_bytes >= _LARGE_BYTES
        may_borrow = self._spec.non_blocking or may_wait
        is_sparse = _SPARSE * entries < rows
        is_whole = (
            self._is_packed and not is_sparse and (rows == 1 or self._spec.bitmask.row_stride)
        )

        if may_borrow and self._is_pinned(bitmask, selection):
            must_finish = not self._spec.non_blocking
            if in_place or (is_sparse and not isinstance(listed, list)):
                return self._on_given, bitmask, selection, True, must_finish
            if is_whole:
                uploaded = streams.upload(bitmask, ahead=not is_idle)
                return self._on_device_copy, uploaded, selection, True, must_finish
        elif may_wait and is_whole and listed is None and self._driver_copies_sooner(bitmask):
            return self._on_device_copy, streams.upload(bitmask, ahead=False), selection, True, True

        used = None
        if isinstance(listed, list) and rows * self._row_bytes > _TINY_BYTES:
            used, selection = _compacted(selection, listed)
        alone = not (is_tiny or is_idle) and used_bytes < _THREADED_BYTES
        pinned = streams.pinned_copy(as_rows(bitmask), used, alone)
        if in_place:
            return self._on_pinned_copy, pinned, selection, True, False
        uploaded = streams.upload(pinned, ahead=not is_idle)
        return self._on_device_copy, uploaded, selection, False, False

    def _driver_copies_sooner(self, bitmask: Array) -> bool:
        """The driver overlaps its copy of pageable memory with the transfer; one thread cannot."""
        if not self._reads_pinned or self._streams.copies_with_threads():
            return False
        return not pinned_bytes_from(self._spec.bitmask.library.address(bitmask))


def _compacted(selection: Selection, listed: list[int]) -> tuple[list[int], Selection]:
    """The bitmask rows in use, and the same selection from a copy of only those."""
    place_of: dict[int, int] = {}
    places = [-1 if row < 0 else place_of.setdefault(row, len(place_of)) for row in listed]
    entries, logits_rows, _, rows, _ = selection
    return list(place_of), Selection(entries, logits_rows, len(place_of), rows, places)


def _with_own_indices(selection: Selection, spec: Spec) -> Selection:
    """The same selection through arrays of the logits' library, on their device."""
    library, device = spec.logits.library, spec.logits.device
    lists = [index for index in selection[3:] if type(index) is list]
    # Two lists are equally long, so one upload serves both.
    uploaded: Array = adopted(np.array(lists, np.int64), library, device) if lists else None

    def own(index: Index, place: int) -> Index:
        if index is None:
            return None
        array = uploaded[place] if type(index) is list else adopted(index[0], library, device)
        return DeviceIndex(array, layout_of(array))

    return Selection(*selection[:3], own(selection.rows, 0), own(selection.mask_rows, -1))
