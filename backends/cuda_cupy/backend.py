"""The `cuda-cupy` backend: mask.cu, compiled at run time by CuPy's NVRTC."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from maskops.arrays.library import Device
from maskops.backends.arguments import LISTED_ITEMSIZE, MaskArguments, c_structs, size_of
from maskops.backends.gpu.backend import LINE_BYTES, STORE_ONLY_TILE, GpuBackend, MaskTile, Variant
from maskops.runtime import cuda_driver
from maskops.runtime.cuda_driver import Kernel


def source() -> str:
    return c_structs(MaskArguments) + Path(__file__).with_name("mask.cu").read_text()


def compiler_options(itemsize: int, tile: MaskTile, variant: Variant) -> tuple[str, ...]:
    definitions = {
        "itemsize": itemsize,
        "line_bytes": LINE_BYTES,
        "listed_itemsize": LISTED_ITEMSIZE,
        "aligned": int(variant >= Variant.ALIGNED),
        "unindexed": int(variant == Variant.UNINDEXED),
        **tile._asdict(),
    }
    return ("-std=c++17", *(f"-D{name.upper()}={value}" for name, value in definitions.items()))


@cache
def _mask_kernel(device: Device, itemsize: int, tile: MaskTile, variant: Variant) -> Kernel:
    # RawKernel would look for the CUDA headers, which this source does not need.
    from cupy.cuda.compiler import compile_using_nvrtc

    gpu = cuda_driver.gpu(device.ordinal)
    options = compiler_options(itemsize, tile, variant)
    with gpu.made_current():
        image, _ = compile_using_nvrtc(source(), options, arch=str(gpu.capability))
    return gpu.load(image, "mask_logits", size_of(MaskArguments), 32 * tile.warps)


class CupyBackend(GpuBackend):
    mask_tiles = (
        MaskTile(8, 16, 4, 1),
        STORE_ONLY_TILE,
        MaskTile(4, 32, 1, 0),
        MaskTile(4, 32, 1, 1),
        MaskTile(8, 32, 1, 1),
        MaskTile(16, 32, 1, 1),
        MaskTile(8, 16, 2, 1),
        MaskTile(4, 32, 2, 1),
        MaskTile(8, 32, 2, 1),
        MaskTile(8, 32, 4, 1),
        MaskTile(4, 16, 8, 1),
    )

    def mask_kernel(
        self, device: Device, itemsize: int, tile: MaskTile, variant: Variant
    ) -> Kernel:
        return _mask_kernel(device, itemsize, tile, variant)


BACKEND = CupyBackend()
