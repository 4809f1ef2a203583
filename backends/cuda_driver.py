"""The few CUDA driver calls that the NVIDIA backends share.

They go through ctypes: that needs no package and no compiler, and adds little to a launch.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

from maskops.backends.gpu_backend import GRID_ROWS, Kernel, fold_rows

_NOT_READY = 600
_CAPABILITY_ATTRIBUTES = 75, 76
_MEMORY_TYPE, _DEVICE_POINTER, _HOST_MEMORY = 2, 3, 1
_MOST_PARAMETERS = 40
_LAUNCH_CONFIG = "3I16sP16s"  # CUlaunchConfig: grid, block and shared bytes, stream, attributes.
_START_EARLY = (c_int * 18)(6, 0, 1)  # CUlaunchAttribute: programmatic stream serialization, on.


class CudaError(RuntimeError):
    """A driver call failed."""


@cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _error(function: str, status: int) -> CudaError:
    text = c_char_p()
    _driver().cuGetErrorString(status, byref(text))
    return CudaError(f"{function}: {(text.value or b'unknown').decode()} (CUDA error {status})")


def call(function: str, *arguments: Any) -> None:
    """Plain integers pass as C ints; handles, addresses and sizes need a ctypes wrapper."""
    if status := getattr(_driver(), function)(*arguments):
        raise _error(function, status)


def create(function: str, *arguments: Any) -> c_void_p:
    """Calls a function whose first parameter receives a handle or an address."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def is_done(function: str, handle: c_void_p) -> bool:
    """For cuEventQuery and cuStreamQuery."""
    status = getattr(_driver(), function)(handle)
    if status not in (0, _NOT_READY):
        raise _error(function, status)
    return status == 0


class _ThreadBuffers(threading.local):
    """The driver reads these while the GIL is released, so each thread has its own."""

    def __init__(self) -> None:
        size = struct.calcsize(f"{_LAUNCH_CONFIG}{_MOST_PARAMETERS}q")
        launch = ctypes.create_string_buffer(size)
        first = ctypes.addressof(launch) + struct.calcsize(_LAUNCH_CONFIG)
        slots = (c_void_p * _MOST_PARAMETERS)(*range(first, first + 8 * _MOST_PARAMETERS, 8))
        self.for_launch = memoryview(launch), byref(launch), byref(slots)

        answers = (c_uint64 * 2)()
        places = (c_void_p * 2)(ctypes.addressof(answers), ctypes.addressof(answers) + 8)
        self.for_pointers = (
            answers,
            byref((c_int * 2)(_MEMORY_TYPE, _DEVICE_POINTER)),
            byref(places),
        )


_buffers = _ThreadBuffers()


def pinned_address(host_address: int) -> int:
    """Where the GPU sees this host memory, or 0 if it is pageable."""
    answers, questions, places = _buffers.for_pointers
    failed = _driver().cuPointerGetAttributes(2, questions, places, c_uint64(host_address))
    return answers[1] if not failed and answers[0] == _HOST_MEMORY else 0


class Gpu:
    """A device's primary context, which is the one that torch and CuPy use."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        device, major, minor = c_int(), c_int(), c_int()
        call("cuDeviceGet", byref(device), ordinal)
        for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            call("cuDeviceGetAttribute", byref(part), attribute, device)
        self.capability = 10 * major.value + minor.value
        self.context = create("cuDevicePrimaryCtxRetain", device)
        version = c_int()
        call("cuDriverGetVersion", byref(version))
        self.overlaps_launches = self.capability >= 90 and version.value >= 12_030
        """Whether a kernel can start early and wait inside for the one before, in graphs too."""

    def is_current(self) -> bool:
        return create("cuCtxGetCurrent").value == self.context.value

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
        parameters: int,
        threads: int,
        shared_bytes: int = 0,
        starts_early: bool = False,
    ) -> Kernel:
        """Loads a cubin or PTX kernel whose parameters are all 64 bits wide."""
        with self.made_current():
            module = create("cuModuleLoadData", image)
            function = create("cuModuleGetFunction", module, name.encode())
        # Triton appends scratch pointers to a kernel's parameters; the padding makes them null.
        pack = struct.Struct(f"{_LAUNCH_CONFIG}{8 * parameters + 32}s").pack_into
        block = struct.pack("4I", threads, 1, 1, shared_bytes)
        attributes = struct.pack("PI", ctypes.addressof(_START_EARLY), starts_early)
        launch_kernel = _driver().cuLaunchKernelEx

        def launch(stream: int, blocks: int, rows: int, arguments: bytes) -> None:
            buffer, config, slots = _buffers.for_launch
            y, z = (rows, 1) if rows <= GRID_ROWS else fold_rows(rows)
            pack(buffer, 0, blocks, y, z, block, stream, attributes, arguments)
            if launch_kernel(config, function, slots, None):
                # The driver refuses a kernel while another device's context, or none, is current.
                with self.made_current():
                    call("cuLaunchKernelEx", config, function, slots, None)

        return launch


gpu = cache(Gpu)
