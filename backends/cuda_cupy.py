"""The `cuda-cupy` backend: mask.cu, compiled at run time by CuPy's NVRTC."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from maskops.backends import cuda_driver
from maskops.backends.gpu_backend import (
    CAREFUL_TILE,
    MASK_PARAMETERS,
    Form,
    GpuBackend,
    Kernel,
    MaskTile,
)
from maskops.layout import Device

SOURCE = Path(__file__).with_name("mask.cu")


def compiler_options(itemsize: int, tile: MaskTile, form: Form) -> tuple[str, ...]:
    definitions = {"itemsize": itemsize, "form": int(form), **tile._asdict()}
    return ("-std=c++17", *(f"-D{name.upper()}={value}" for name, value in definitions.items()))


@cache
def _mask_kernel(device: Device, itemsize: int, tile: MaskTile, form: Form) -> Kernel:
    # RawKernel would look for the CUDA headers, which this source does not need.
    from cupy.cuda.compiler import compile_using_nvrtc

    gpu = cuda_driver.gpu(device.ordinal)
    options = compiler_options(itemsize, tile, form)
    with gpu.made_current():
        image, _ = compile_using_nvrtc(SOURCE.read_text(), options, arch=str(gpu.capability))
    return gpu.load(image, "mask_logits", MASK_PARAMETERS, 32 * tile.warps)


class CupyBackend(GpuBackend):
    mask_tiles = (
        MaskTile(8, 16, 4, 1),
        CAREFUL_TILE,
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

    def mask_kernel(self, device: Device, itemsize: int, tile: MaskTile, form: Form) -> Kernel:
        return _mask_kernel(device, itemsize, tile, form)


BACKEND = CupyBackend()
