"""NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np

from maskops.arrays.library import HOST, Array, Device, Layout, Library, row_and_column_strides
from maskops.runtime.internals import numpy_address


@cache
def dtype_name(dtype: np.dtype[np.generic]) -> str:
    """Swapped byte orders keep their prefix, so that no list of accepted names holds them."""
    return dtype.name if dtype.isnative else dtype.str


class NumpyLibrary(Library):
    name = "numpy"
    module = np
    address = staticmethod(numpy_address)

    @staticmethod
    def signature(array: Array) -> Hashable:
        return array.shape, array.strides, array.dtype, array.flags.writeable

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

    def adopt(self, array: Array, source: Layout, device: Device) -> Array:
        return source.library.to_numpy(array)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def vector_test(self, device: Device, dtypes: tuple[str, ...]) -> Callable[[Any, int], bool]:
        accepted = set(map(np.dtype, dtypes))
        return lambda value, length: (
            type(value) is np.ndarray
            and value.dtype in accepted
            and value.shape == (length,)
            and value.flags.c_contiguous
        )

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)


LIBRARY = NumpyLibrary()
