"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import cupy

from maskops.arrays import library_of
from maskops.arrays_numpy import dtype_name
from maskops.layout import HOST, Array, Device, Glance, Layout, Library, row_and_column_strides

_KIND = "hip" if cupy.cuda.runtime.is_hip else "cuda"


class CupyLibrary(Library):
    name = "cupy"
    module = cupy

    @staticmethod
    def address(array: Array) -> int:
        return array.data.ptr

    @staticmethod
    def glance(array: Array) -> Glance:
        rows, width = array.shape if array.ndim == 2 else (1, array.size)
        data = array.data
        misalignment = data.ptr % array.itemsize
        return rows, width, (data.device_id, array.dtype, width, array.strides, misalignment)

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

    def adopt(self, array: Array, device: Device) -> Array:
        source = library_of(array)
        if source is self:
            return array
        with self.using(device):
            if source.layout(array).device == HOST:
                # CuPy would read pinned memory later; a pageable copy is taken at once.
                return cupy.asarray(source.to_numpy(array).copy())
            return cupy.from_dlpack(array.detach())

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def using(self, device: Device) -> AbstractContextManager[object]:
        return cupy.cuda.Device(device.ordinal)

    @contextmanager
    def side_stream(self, device: Device) -> Iterator[None]:
        with self.using(device), cupy.cuda.Stream(non_blocking=True):
            yield

    def stream_getter(self, device: Device) -> Callable[[], int]:
        current_stream, ordinal = cupy.cuda.get_current_stream, device.ordinal
        return lambda: current_stream(ordinal).ptr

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
