"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import cupy
import cupyx

from maskops.arrays.library import HOST, Array, Device, Layout, Library, row_and_column_strides
from maskops.arrays.lookup import to_numpy
from maskops.arrays.numpy import dtype_name
from maskops.arrays.streams import Streams

_KIND = "hip" if cupy.cuda.runtime.is_hip else "cuda"


class CupyStreams(Streams):
    pinned_library = "numpy"

    def __init__(self, device: Device) -> None:
        super().__init__(device, LIBRARY.stream_getter(device))
        self._ordinal = device.ordinal
        with cupy.cuda.Device(device.ordinal):
            self._second = cupy.cuda.Stream(non_blocking=True)

    def current(self) -> Any:
        return cupy.cuda.get_current_stream(self._ordinal)

    def is_idle(self) -> bool:
        with cupy.cuda.Device(self._ordinal):
            return self.current().done

    def record(self) -> Callable[[], bool]:
        with cupy.cuda.Device(self._ordinal):
            event = self.current().record(cupy.cuda.Event(disable_timing=True))
        return lambda: event.done

    def finish(self) -> None:
        with cupy.cuda.Device(self._ordinal):
            self.current().synchronize()

    def pinned_copy(
        self, array: Array, rows: list[int] | None = None, alone: bool = False
    ) -> Array:
        source = to_numpy(array) if rows is None else to_numpy(array)[rows]
        pinned = cupyx.empty_pinned(source.shape, source.dtype)
        pinned[...] = source
        return pinned

    def upload(self, array: Array, ahead: bool) -> Array:
        source, current = to_numpy(array), self.current()
        with cupy.cuda.Device(self._ordinal):
            with self._second if ahead else current as stream:
                uploaded = cupy.empty(source.shape, source.dtype)
                uploaded.set(source, stream)
            if ahead:
                current.wait_event(self._second.record(cupy.cuda.Event(disable_timing=True)))
                # CuPy has no record_stream. A block of the current stream's own is safe to drop.
                uploaded, source = uploaded.copy(), (source, uploaded)
        self.keep_alive(source)
        return uploaded


_streams = cache(CupyStreams)


class CupyLibrary(Library):
    name = "cupy"
    module = cupy

    @staticmethod
    def address(array: Array) -> int:
        return array.data.ptr

    @staticmethod
    def signature(array: Array) -> Hashable:
        data = array.data
        return array.shape, array.strides, array.dtype, data.device_id, data.ptr % array.itemsize

    def layout(self, array: Array) -> Layout:
        if any(offset % array.itemsize for offset in (array.data.ptr, *array.strides)):
            raise ValueError(
                f"a CuPy array's elements are not on {array.itemsize}-byte boundaries; "
                "a GPU cannot address them"
            )
        return Layout(
            self,
            Device(_KIND, array.data.device_id),
            dtype_name(array.dtype),
            array.itemsize,
            array.shape[-1] if array.ndim else 1,
            *row_and_column_strides(array.strides),
        )

    def adopt(self, array: Array, source: Layout, device: Device) -> Array:
        if source.library is self:
            return array
        if source.device != HOST:
            with self.using(device):
                return cupy.from_dlpack(array.detach())
        streams = self.streams(device)
        with streams.host_work():
            return streams.upload(streams.pinned_copy(array), ahead=not streams.is_idle())

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def vector_test(self, device: Device, dtypes: tuple[str, ...]) -> Callable[[Any, int], bool]:
        return lambda value, length: (
            type(value) is cupy.ndarray
            and value.shape == (length,)
            and value.strides == (value.itemsize,)
            and dtype_name(value.dtype) in dtypes
            and value.data.device_id == device.ordinal
            and value.data.ptr % value.itemsize == 0
        )

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def allocator(self, dtype: str, device: Device) -> Callable[[Any], Array]:
        def allocate(shape: Any) -> Array:
            with self.using(device):
                return cupy.empty(shape, dtype)

        return allocate

    def using(self, device: Device) -> AbstractContextManager[object]:
        return cupy.cuda.Device(device.ordinal)

    @contextmanager
    def isolated(self, device: Device) -> Iterator[None]:
        relaxed = self.streams(device).host_work()
        with self.using(device), relaxed, cupy.cuda.Stream(non_blocking=True):
            yield

    def stream_getter(self, device: Device) -> Callable[[], int]:
        current_stream, ordinal = cupy.cuda.get_current_stream, device.ordinal
        return lambda: current_stream(ordinal).ptr

    def streams(self, device: Device) -> Streams:
        return _streams(device)

    def is_capturing(self, device: Device) -> bool:
        with self.using(device):
            return cupy.cuda.get_current_stream().is_capturing()

    def current_gpu(self) -> Device | None:
        try:
            return Device(_KIND, cupy.cuda.runtime.getDevice())
        except cupy.cuda.runtime.CUDARuntimeError:
            return None

    def device_name(self, device: Device) -> str:
        return cupy.cuda.runtime.getDeviceProperties(device.ordinal)["name"].decode()


LIBRARY = CupyLibrary()
