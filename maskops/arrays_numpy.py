"""NumPy arrays."""

from __future__ import annotations

from functools import cache

import numpy as np

from maskops.arrays import library_of
from maskops.layout import HOST, Array, Device, Glance, Layout, Library, row_and_column_strides


@cache
def dtype_name(dtype: np.dtype[np.generic]) -> str:
    """Swapped byte orders keep their prefix, so that no list of accepted names holds them."""
    return dtype.name if dtype.isnative else dtype.str


class NumpyLibrary(Library):
    name = "numpy"
    module = np

    @staticmethod
    def address(array: Array) -> int:
        return array.ctypes.data

    @staticmethod
    def glance(array: Array) -> Glance:
        rows, width = array.shape if array.ndim == 2 else (1, array.size)
        return rows, width, ("numpy", array.dtype, width, array.strides, array.flags.writeable)

    def layout(self, array: Array) -> Layout:
        return Layout(
            self,
            HOST,
            dtype_name(array.dtype),
            array.itemsize,
            array.shape[-1] if array.ndim else 1,
            *row_and_column_strides(array.strides),
            writable=array.flags.writeable,
        )

    def adopt(self, array: Array, device: Device) -> Array:
        return library_of(array).to_numpy(array)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)


LIBRARY = NumpyLibrary()
