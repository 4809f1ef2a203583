"""What the framework knows about an array, whichever library owns it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A torch tensor, or a NumPy, CuPy, JAX or MLX array."""

ScratchAllocator: TypeAlias = Callable[..., None]
"""Takes a size, the current stream, a function and more arguments. Calls the function with the
address of that many bytes, the stream and those arguments, and then frees them in stream order."""


class Device(NamedTuple):
    kind: str
    """cpu, cuda (NVIDIA), hip (AMD), another of torch's device types, or jax or mlx."""
    ordinal: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "hip")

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

    def byte_span(self, rows: int) -> tuple[int, int]:
        """Where the memory of this many rows starts and stops, counted from the first element."""
        if not (rows and self.width):
            return 0, 0
        down, across = (rows - 1) * self.row_stride, (self.width - 1) * self.column_stride
        return min(down, 0) + min(across, 0), max(down, 0) + max(across, 0) + self.itemsize


def row_and_column_strides(strides: tuple[int, ...]) -> tuple[int, int]:
    return (strides[0] if len(strides) > 1 else 0, strides[-1] if strides else 0)


def rows_and_width(array: Array) -> tuple[int, int]:
    shape = array.shape
    return shape if len(shape) == 2 else (1, shape[-1] if shape else 1)


def as_rows(array: Array) -> Array:
    return array if array.ndim == 2 else array[None]


class Library(ABC):
    """The operations that the libraries spell differently. The defaults are NumPy's."""

    name: str
    module: Any
    is_mutable = True
    """False for JAX and MLX, whose arrays have no address that a kernel may use."""
    id_dtype = "int64"
    address: Callable[[Array], int]
    mark_written: Callable[[tuple[Array]], None] | None = None
    pair_signature: Callable[[Array, Array], Hashable] | None = None
    """A quicker way to the signatures of logits and bitmask. It gives None to bypass the cache."""

    @staticmethod
    def signature(array: Array) -> Hashable:
        """Equal wherever the shape and the `Layout` are. It runs on every call."""
        raise TypeError("this library's arrays have no signature")

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def adopt(self, array: Array, source: Layout, device: Device) -> Array:
        """`array`, from any library, as one of ours on `device`. It may share the memory.

        An upload waits for nothing, and the caller may overwrite the source straight away.
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> Array:
        """A view of a host array, or a copy of a GPU array."""

    def lacks_memory(self, array: Array) -> bool:
        """Whether an array that has elements has no memory at its address."""
        return False

    def is_traced(self, array: Array) -> bool:
        """Whether operations on this array are being recorded or transformed, not just run."""
        return False

    def vector_test(self, device: Device, dtypes: tuple[str, ...]) -> Callable[[Any, int], bool]:
        """Gives a quick test for one of our arrays that is contiguous and of a given length."""
        return lambda value, length: False

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(getattr(self.module, dtype, dtype))

    def contiguous(self, array: Array) -> Array:
        return self.module.ascontiguousarray(array)

    def allocator(self, dtype: str, device: Device) -> Callable[[Any], Array]:
        """Gives a function from a shape to an uninitialised array."""
        return partial(self.module.empty, dtype=dtype)

    def scratch_allocator(self, device: Device) -> ScratchAllocator:
        new_bytes = self.allocator("uint8", device)

        def run(size: int, stream: int, use: Callable[..., None], *rest: Any) -> None:
            scratch = new_bytes(size)
            use(self.address(scratch), stream, *rest)

        return run

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Array:
        return self.allocator(dtype, device)(shape)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, device: Device) -> Array:
        return self.module.full(shape, value, dtype=getattr(self.module, dtype, dtype))

    def arange(self, stop: int, device: Device) -> Array:
        return self.module.arange(stop, dtype=self.module.int32)

    def row_maxima(self, rows: Array) -> Array:
        return rows.max(axis=1, keepdims=True)

    def sort(self, rows: Array) -> Array:
        return self.module.sort(rows, axis=-1)

    def stable_argsort(self, rows: Array) -> Array:
        return self.module.argsort(rows, axis=-1, kind="stable")

    def take_along_rows(self, rows: Array, columns: Array) -> Array:
        return self.module.take_along_axis(rows, columns, axis=-1)

    def widest_float(self, device: Device) -> str:
        return "float64"

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of arrays, through the library's own compiler if it needs one."""
        return function

    def fresh_seed(self, device: Device) -> int | Array | None:
        """A seed from the library's global generator, or None if users do not expect that."""
        return None

    def using(self, device: Device) -> AbstractContextManager[object]:
        """Makes array operations run on `device`."""
        return nullcontext()

    def isolated(self, device: Device) -> AbstractContextManager[object]:
        """Makes array operations run on `device` now, apart from the caller's queue and traces."""
        return nullcontext()

    def stream_getter(self, device: Device) -> Callable[[], int]:
        """A function that gives the raw handle of the current stream."""
        return lambda: 0

    def streams(self, device: Device) -> Any:
        """The `Streams` of a GPU."""
        raise TypeError(f"{self.name} has no streams on {device}")

    def is_capturing(self, device: Device) -> bool:
        return False

    def current_gpu(self) -> Device | None:
        return None

    def device_name(self, device: Device) -> str:
        return device.kind

    def __repr__(self) -> str:
        return self.name
