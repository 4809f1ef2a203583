"""Compiles Triton kernels ahead of time, so that a launch binds no arguments."""

from __future__ import annotations

from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from maskops.backends import cuda_driver
from maskops.backends.gpu_backend import Kernel, fold_rows
from maskops.backends.operands import unpacked
from maskops.layout import HOST, Device


def compile_for(
    target: Any, function: Any, warps: int, registers: int | None = None, **constants: Any
) -> Any:
    signature = {name: "constexpr" if name in constants else "i64" for name in function.arg_names}
    options = {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}
    return triton.compile(ASTSource(function, signature, constants), target, options)


@cache
def load(
    device: Device, function: Any, warps: int, registers: int | None = None, **constants: Any
) -> Kernel:
    """`constants` are the kernel's last parameters, in order."""
    if device == HOST:
        return _interpreted(function, constants)
    if device.kind != "cuda":
        return through_triton_launcher(device, function, warps, registers, **constants)
    # Our own launcher is quicker than Triton's, and needs no C compiler.
    gpu = cuda_driver.gpu(device.ordinal)
    compiled = compile_for(
        GPUTarget("cuda", gpu.capability, 32), function, warps, registers, **constants
    )
    parameters, metadata = len(function.arg_names) - len(constants), compiled.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    starts_early = "griddepcontrol.wait" in compiled.asm["ptx"]
    return gpu.load(
        compiled.kernel, metadata.name, parameters, threads, metadata.shared, starts_early
    )


def overlaps_launches(device: Device) -> bool:
    return device.kind == "cuda" and cuda_driver.gpu(device.ordinal).overlaps_launches


def through_triton_launcher(
    device: Device, function: Any, warps: int, registers: int | None = None, **constants: Any
) -> Kernel:
    import torch

    with torch.cuda.device(device.ordinal):
        target = triton.runtime.driver.active.get_current_target()
        compiled = compile_for(target, function, warps, registers, **constants)
        compiled[1, 1, 1]  # Loads it now, not at the first request.

    def launch(stream: int, blocks: int, rows: int, arguments: bytes) -> None:
        with torch.cuda.device(device.ordinal):
            compiled[(blocks, *fold_rows(rows))](
                *unpacked(arguments), *constants.values(), stream=stream
            )

    return launch


def _interpreted(function: Any, constants: dict[str, Any]) -> Kernel:
    def launch(stream: int, blocks: int, rows: int, arguments: bytes) -> None:
        function[(blocks, *fold_rows(rows))](*unpacked(arguments), **constants)

    return launch
