"""The `cuda-cupy` backend: mask.cu, compiled at run time by CuPy's NVRTC."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from maskops.backends import cuda_driver
from maskops.backends.gpu_backend import MASK_PARAMETERS, GpuBackend, Kernel, MaskTile
from maskops.layout import Device

SOURCE = Path(__file__).with_name("mask.cu")


def compiler_options(itemsize: int, tile: MaskTile, regular: bool) -> tuple[str, ...]:
    definitions = {"itemsize": itemsize, "regular": int(regular), **tile._asdict()}
    return ("-std=c++17", *(f"-D{name.upper()}={value}" for name, value in definitions.items()))


@cache
def _mask_kernel(device: Device, itemsize: int, tile: MaskTile, regular: bool) -> Kernel:
    # RawKernel would look for the CUDA headers, which this source does not need.
    from cupy.cuda.compiler import compile_using_nvrtc

    gpu = cuda_driver.gpu(device.ordinal)
    options = compiler_options(itemsize, tile, regular)
    with gpu.made_current():
        image, _ = compile_using_nvrtc(SOURCE.read_text(), options, arch=str(gpu.capability))
    return gpu.load(image, "mask_logits", MASK_PARAMETERS, 32 * tile.warps)


class CupyBackend(GpuBackend):
    def mask_kernel(self, device: Device, itemsize: int, tile: MaskTile, regular: bool) -> Kernel:
        return _mask_kernel(device, itemsize, tile, regular)


BACKEND = CupyBackend()
