"""Compiles Triton kernels ahead of time, so that a launch binds no arguments."""

from __future__ import annotations

import re
import tempfile
from functools import cache
from itertools import repeat
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from maskops.arrays.library import HOST, Device
from maskops.backends.arguments import filled, unpacked
from maskops.runtime import cuda_driver
from maskops.runtime.cuda_driver import Kernel, fold_rows


def compile_for(
    target: Any, function: Any, record: Any, warps: int, registers: int | None, **constants: Any
) -> Any:
    signature = {"call": filled(record, repeat("i64")), **dict.fromkeys(constants, "constexpr")}
    source = ASTSource(function, signature, constants)
    options = {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}
    try:
        return triton.compile(source, target, options)
    except OSError:  # Triton cannot compile without its cache, and the home may be read-only.
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return triton.compile(source, target, options)


@cache
def load(
    device: Device, function: Any, record: Any, warps: int, registers: int | None, **constants: Any
) -> Kernel:
    """The kernel's first parameter, `call`, is a `record`. `constants` are the others, in order."""
    if device == HOST:
        return lambda stream, blocks, rows, arguments: function[(blocks, *fold_rows(rows))](
            unpacked(record, arguments), **constants
        )
    if device.kind != "cuda":
        return through_triton_launcher(device, function, record, warps, registers, **constants)
    # Our own launcher is quicker than Triton's, and needs no C compiler.
    gpu = cuda_driver.gpu(device.ordinal)
    target = GPUTarget("cuda", gpu.capability, 32)
    compiled = compile_for(target, function, record, warps, registers, **constants)
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    return gpu.load(
        compiled.kernel,
        metadata.name,
        argument_bytes(ptx),
        metadata.num_warps * metadata.target.warp_size,
        metadata.shared,
        starts_early="griddepcontrol.wait" in ptx,
    )


def argument_bytes(ptx: str) -> int:
    """Triton appends scratch pointers to a kernel's parameters. Ours need none, and pass null."""
    return 8 * re.findall(r"\.entry\s+\w+\s*\((.*?)\)", ptx, re.S)[0].count(".param ")


def overlaps_launches(device: Device) -> bool:
    return device.kind == "cuda" and cuda_driver.gpu(device.ordinal).overlaps_launches


def through_triton_launcher(
    device: Device, function: Any, record: Any, warps: int, registers: int | None, **constants: Any
) -> Kernel:
    import torch

    with torch.cuda.device(device.ordinal):
        target = triton.runtime.driver.active.get_current_target()
        compiled = compile_for(target, function, record, warps, registers, **constants)
        compiled[1, 1, 1]  # Loads it now, not at the first request.

    def launch(stream: int, blocks: int, rows: int, arguments: bytes) -> None:
        with torch.cuda.device(device.ordinal):
            compiled[(blocks, *fold_rows(rows))](
                unpacked(record, arguments), *constants.values(), stream=stream
            )

    return launch
