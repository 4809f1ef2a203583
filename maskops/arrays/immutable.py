"""What JAX and MLX have in common: no strides, no addresses, and no 64-bit types by default."""

from __future__ import annotations

import numpy as np

from maskops.arrays.library import HOST, Array, Device, Layout, Library


class ImmutableLibrary(Library):
    is_mutable = False
    id_dtype = "int32"

    def layout(self, array: Array) -> Layout:
        """The library places its arrays itself, so one `Device` stands for all of its own."""
        dtype, width = str(array.dtype).rpartition(".")[2], array.shape[-1] if array.ndim else 1
        layout = Layout(self, Device(self.name), dtype, array.itemsize, 0, 0, 0, writable=False)
        return layout.contiguous(width)

    def adopt(self, array: Array, source: Layout, device: Device) -> Array:
        if source.library is self:
            return array
        assert source.device == HOST
        # A copy, as the library may read it after the caller has overwritten it.
        return self.module.asarray(np.array(source.library.to_numpy(array), order="C"))

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def contiguous(self, array: Array) -> Array:
        return array

    def widest_float(self, device: Device) -> str:
        return "float32"

    def stable_argsort(self, rows: Array) -> Array:
        return self.module.argsort(rows, axis=-1)
