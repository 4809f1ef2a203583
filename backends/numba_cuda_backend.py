"""The `numba-cuda` backend. numba only compiles; its own launch costs ten of ours."""

from __future__ import annotations

import re
from functools import cache

import numba
from numba import cuda

from maskops.backends import cuda_driver
from maskops.backends.gpu_backend import (
    CAREFUL_TILE,
    MASK_PARAMETERS,
    Form,
    GpuBackend,
    Kernel,
    MaskTile,
    fold_rows,
)
from maskops.backends.numba_cuda_kernel import build
from maskops.backends.numba_cuda_memory import IS_SIMULATED
from maskops.backends.operands import unpacked
from maskops.layout import Device


def compile_to_ptx(capability: int, itemsize: int, tile: MaskTile, regular: bool) -> str:
    signature = numba.void(*[numba.int64] * MASK_PARAMETERS)
    return cuda.compile_ptx(build(itemsize, tile, regular), signature, cc=divmod(capability, 10))[0]


@cache
def _mask_kernel(device: Device, itemsize: int, tile: MaskTile, regular: bool) -> Kernel:
    threads = 32 * tile.warps
    if IS_SIMULATED:
        kernel = cuda.jit(build(itemsize, tile, regular))
        return lambda stream, blocks, rows, arguments: kernel[(blocks, *fold_rows(rows)), threads](
            *unpacked(arguments)
        )

    from cuda.core import Linker, LinkerOptions, ObjectCode

    gpu = cuda_driver.gpu(device.ordinal)
    ptx = compile_to_ptx(gpu.capability, itemsize, tile, regular)
    # Assembled here, because a driver older than the compiler would refuse its PTX.
    options = LinkerOptions(arch=f"sm_{gpu.capability}")
    cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code
    name = re.findall(r"\.entry\s+(\w+)", ptx)[0]
    return gpu.load(bytes(cubin), name, MASK_PARAMETERS, threads)


class NumbaCudaBackend(GpuBackend):
    starts_slowly = True
    emulator = "NUMBA_ENABLE_CUDASIM" if IS_SIMULATED else None
    mask_tiles = (
        MaskTile(4, 32, 2, 1),
        CAREFUL_TILE,
        MaskTile(4, 32, 1, 1),
        MaskTile(4, 32, 4, 1),
        MaskTile(4, 16, 8, 1),
    )

    def mask_kernel(self, device: Device, itemsize: int, tile: MaskTile, form: Form) -> Kernel:
        return _mask_kernel(device, itemsize, tile, form >= Form.REGULAR)


BACKEND = NumbaCudaBackend()
