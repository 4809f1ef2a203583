"""The `numba-cuda` backend. numba only compiles; its own launch costs ten of ours."""

from __future__ import annotations

import re
from functools import cache
from itertools import repeat

import numba
from numba import cuda

from maskops.arrays.library import Device
from maskops.backends.arguments import MaskArguments, filled, size_of, unpacked
from maskops.backends.gpu.backend import STORE_ONLY_TILE, GpuBackend, MaskTile, Variant
from maskops.backends.numba_cuda.mask import build
from maskops.backends.numba_cuda.memory import IS_SIMULATED
from maskops.runtime import cuda_driver
from maskops.runtime.cuda_driver import Kernel, fold_rows


def compile_to_ptx(capability: int, itemsize: int, tile: MaskTile, aligned: bool) -> str:
    signature = numba.void(numba.typeof(filled(MaskArguments, repeat(0))))
    return cuda.compile_ptx(build(itemsize, tile, aligned), signature, cc=divmod(capability, 10))[0]


@cache
def _mask_kernel(device: Device, itemsize: int, tile: MaskTile, aligned: bool) -> Kernel:
    threads = 32 * tile.warps
    if IS_SIMULATED:
        kernel = cuda.jit(build(itemsize, tile, aligned))
        return lambda stream, blocks, rows, arguments: kernel[(blocks, *fold_rows(rows)), threads](
            unpacked(MaskArguments, arguments)
        )

    from cuda.core import Linker, LinkerOptions, ObjectCode

    gpu = cuda_driver.gpu(device.ordinal)
    ptx = compile_to_ptx(gpu.capability, itemsize, tile, aligned)
    # Assembled here, because a driver older than the compiler would refuse its PTX.
    options = LinkerOptions(arch=f"sm_{gpu.capability}")
    cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code
    name = re.findall(r"\.entry\s+(\w+)", ptx)[0]
    return gpu.load(bytes(cubin), name, size_of(MaskArguments), threads)


class NumbaCudaBackend(GpuBackend):
    starts_slowly = True
    emulator = "NUMBA_ENABLE_CUDASIM" if IS_SIMULATED else None
    mask_tiles = (
        MaskTile(4, 32, 2, 1),
        STORE_ONLY_TILE,
        MaskTile(4, 32, 1, 1),
        MaskTile(4, 32, 4, 1),
        MaskTile(4, 16, 8, 1),
    )

    def mask_kernel(
        self, device: Device, itemsize: int, tile: MaskTile, variant: Variant
    ) -> Kernel:
        return _mask_kernel(device, itemsize, tile, variant >= Variant.ALIGNED)


BACKEND = NumbaCudaBackend()
