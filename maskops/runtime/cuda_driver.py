"""The few CUDA driver calls that no array library offers cheaply.

They go through ctypes: that needs no package and no compiler, and adds little to a launch.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, TypeAlias

Kernel: TypeAlias = Callable[[int, int, int, bytes], None]
"""Takes a stream, the blocks in a row, the rows, and the kernel's packed arguments."""

MOST_GRID_ROWS = 65_535
_MOST_ARGUMENT_BYTES = 1024
_LAUNCH_CONFIG = "3I16sP16s"  # CUlaunchConfig: grid, block and shared bytes, stream, attributes.


class Cu(IntEnum):
    """The driver's constants, by their names in cuda.h less the CU_ prefix."""

    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    POINTER_ATTRIBUTE_MEMORY_TYPE = 2
    POINTER_ATTRIBUTE_DEVICE_POINTER = 3
    POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
    POINTER_ATTRIBUTE_RANGE_SIZE = 12
    MEMORYTYPE_HOST = 1
    STREAM_CAPTURE_MODE_RELAXED = 2
    LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
    LAUNCH_PARAM_END_AS_INT = 0
    LAUNCH_PARAM_BUFFER_POINTER_AS_INT = 1
    LAUNCH_PARAM_BUFFER_SIZE_AS_INT = 2


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


_START_EARLY = LaunchAttribute(Cu.LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
_POINTER_QUESTIONS = (c_int * 4)(
    Cu.POINTER_ATTRIBUTE_MEMORY_TYPE,
    Cu.POINTER_ATTRIBUTE_DEVICE_POINTER,
    Cu.POINTER_ATTRIBUTE_RANGE_START_ADDR,
    Cu.POINTER_ATTRIBUTE_RANGE_SIZE,
)


class CudaError(RuntimeError):
    """A driver call failed."""


@cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    """Plain integers pass as C ints; handles, addresses and sizes need a ctypes wrapper."""
    if status := getattr(_driver(), function)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise CudaError(f"{function}: {(text.value or b'unknown').decode()} (CUDA error {status})")


def create(function: str, *arguments: Any) -> c_void_p:
    """Calls a function whose first parameter receives a handle or an address."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def fold_rows(rows: int) -> tuple[int, int]:
    """The grid's y and z; a block's row is `z * gridDim.y + y`."""
    if rows <= MOST_GRID_ROWS:
        return rows, 1
    layers = -(-rows // MOST_GRID_ROWS)
    return -(-rows // layers), layers


class _ThreadBuffers(threading.local):
    """The driver uses these while the GIL is released, so each thread has its own."""

    def __init__(self) -> None:
        # A launch's config, then the size of its arguments, then the arguments.
        size_at = struct.calcsize(_LAUNCH_CONFIG)
        launch = ctypes.create_string_buffer(size_at + 8 + _MOST_ARGUMENT_BYTES)
        extra = (c_void_p * 5)(
            Cu.LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
            ctypes.addressof(launch) + size_at,
            Cu.LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            ctypes.addressof(launch) + size_at + 8,
            Cu.LAUNCH_PARAM_END_AS_INT,
        )
        self.for_launch = memoryview(launch), byref(launch), byref(extra)

        answers = (c_uint64 * len(_POINTER_QUESTIONS))()
        first = ctypes.addressof(answers)
        places = (c_void_p * len(answers))(*range(first, first + 8 * len(answers), 8))
        self.for_pointers = answers, byref(_POINTER_QUESTIONS), byref(places)


_buffers = _ThreadBuffers()


def pinned_bytes_from(address: int) -> int:
    """How many bytes from this host address on are pinned, and at that address for a kernel too."""
    answers, questions, places = _buffers.for_pointers
    failed = _driver().cuPointerGetAttributes(len(answers), questions, places, c_uint64(address))
    memory_type, device_address, start, size = answers[:]
    is_mapped = not failed and memory_type == Cu.MEMORYTYPE_HOST and device_address == address
    return start + size - address if is_mapped else 0


class HostWork:
    """A context for allocating, copying and querying on a GPU through its array library.

    While any thread captures a CUDA graph, such calls in every other thread fail and end that
    capture, unless that thread's capture mode is relaxed. And an event must not be made in a
    context that is not the library's, as that may be destroyed first. A green context shares the
    primary one's events, but has its own streams, so it stays current.
    """

    __slots__ = ("_has_pushed", "_mode", "_primary")

    def __init__(self, ordinal: int) -> None:
        self._primary = gpu(ordinal).context

    def __enter__(self) -> None:
        driver, current = _driver(), c_void_p()
        driver.cuCtxGetCurrent(byref(current))
        self._has_pushed = current.value != self._primary.value and not _is_green_current()
        if self._has_pushed:
            call("cuCtxPushCurrent_v2", self._primary)
        self._mode = byref(c_int(Cu.STREAM_CAPTURE_MODE_RELAXED))
        driver.cuThreadExchangeStreamCaptureMode(self._mode)

    def __exit__(self, *exception: object) -> None:
        _driver().cuThreadExchangeStreamCaptureMode(self._mode)
        if self._has_pushed:
            create("cuCtxPopCurrent_v2")


def _is_green_current() -> bool:
    green = c_void_p()
    if hasattr(_driver(), "cuStreamGetGreenCtx"):  # From CUDA 12.4.
        _driver().cuStreamGetGreenCtx(None, byref(green))
    return bool(green.value)


class Gpu:
    """Loads kernels into a device's primary context, which torch, CuPy and green contexts share."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        device, major, minor, version = c_int(), c_int(), c_int(), c_int()
        call("cuDeviceGet", byref(device), ordinal)
        attribute = "cuDeviceGetAttribute"
        call(attribute, byref(major), Cu.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        call(attribute, byref(minor), Cu.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        call("cuDriverGetVersion", byref(version))
        self.ordinal, self.capability = ordinal, 10 * major.value + minor.value
        self.context = create("cuDevicePrimaryCtxRetain", device)
        self.overlaps_launches = self.capability >= 90 and version.value >= 12_030
        """Whether programmatic dependent launch works, in graphs too."""

    @contextmanager
    def made_current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            create("cuCtxPopCurrent_v2")

    def load(
        self,
        image: bytes,
        name: str,
        argument_bytes: int,
        threads: int,
        shared_bytes: int = 0,
        starts_early: bool = False,
    ) -> Kernel:
        """Loads a cubin or PTX kernel. Arguments shorter than `argument_bytes` end in zeros."""
        with HostWork(self.ordinal), self.made_current():
            module = create("cuModuleLoadData", image)
            function = c_void_p.from_param(
                create("cuModuleGetFunction", module, name.encode()).value
            )
        pack = struct.Struct(f"{_LAUNCH_CONFIG}N{argument_bytes}s").pack_into
        block = struct.pack("4I", threads, 1, 1, shared_bytes)
        attributes = struct.pack("PI", ctypes.addressof(_START_EARLY), starts_early)
        launch_kernel = _driver().cuLaunchKernelEx

        def launch(stream: int, blocks: int, rows: int, arguments: bytes) -> None:
            buffer, config, extra = _buffers.for_launch
            y, z = (rows, 1) if rows <= MOST_GRID_ROWS else fold_rows(rows)
            pack(buffer, 0, blocks, y, z, block, stream, attributes, argument_bytes, arguments)
            if launch_kernel(config, function, None, extra):
                # The driver refuses a kernel while another device's context, or none, is current.
                with self.made_current():
                    call("cuLaunchKernelEx", config, function, None, extra)

        return launch


gpu = cache(Gpu)
