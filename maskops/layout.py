"""What the framework knows about an array, whichever library owns it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A torch tensor, a NumPy array or a CuPy array."""

Glance: TypeAlias = tuple[int, int, Hashable]
"""An array's rows, its width, and a key that is equal wherever the `Layout` is."""


class Device(NamedTuple):
    kind: str
    """cpu, cuda (NVIDIA), hip (AMD), or another of torch's device types."""
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


HOST = Device("cpu")


class Layout(NamedTuple):
    """An array seen as rows, without its row count or address. Strides are in bytes."""

    library: Library
    device: Device
    dtype: str
    itemsize: int
    width: int
    row_stride: int
    column_stride: int
    writable: bool = True
    records_gradients: bool = False

    def contiguous(self, width: int) -> Layout:
        return self._replace(
            width=width, row_stride=width * self.itemsize, column_stride=self.itemsize
        )


def row_and_column_strides(strides: tuple[int, ...]) -> tuple[int, int]:
    return (strides[0] if len(strides) > 1 else 0, strides[-1] if strides else 0)


class Library(ABC):
    """The few operations that torch, NumPy and CuPy spell differently."""

    name: str
    module: Any
    address: Callable[[Array], int]
    mark_written: Callable[[tuple[Array]], None] | None = None

    @staticmethod
    @abstractmethod
    def glance(array: Array) -> Glance:
        """Runs on every call, so it reads as little as it can."""

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def adopt(self, array: Array, device: Device) -> Array:
        """`array`, from any library, as one of ours on `device`.

        An upload waits for nothing, and the caller may overwrite the source straight away.
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> Array:
        """A view of a host array, or a copy of a GPU array."""

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Array:
        with self.using(device):
            return self.module.empty(shape, dtype)

    def using(self, device: Device) -> AbstractContextManager[object]:
        """Makes array operations run on `device`."""
        return nullcontext()

    def side_stream(self, device: Device) -> AbstractContextManager[object]:
        """Makes array operations run on `device` without queueing behind the caller's work."""
        return nullcontext()

    def stream_getter(self, device: Device) -> Callable[[], int]:
        """A function that gives the raw handle of the current stream."""
        return lambda: 0

    def is_capturing(self, device: Device) -> bool:
        return False

    def current_gpu(self) -> Device | None:
        return None

    def device_name(self, device: Device) -> str:
        return device.kind

    def __repr__(self) -> str:
        return self.name
