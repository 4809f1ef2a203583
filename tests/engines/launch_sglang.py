"""`python -m sglang.launch_server` for a CPU-only torch, which its CUDA packages cannot load in.

SGLang's worker processes import this file again, and so get the same stand-ins.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch


def missing_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return refuse


kernels = sys.modules["sgl_kernel"] = ModuleType("sgl_kernel")
kernels.__spec__, kernels.__getattr__ = ModuleSpec("sgl_kernel", None), missing_kernel
for unused in ("nms", "qnms"):  # torchvision does not import unless they are declared.
    torch.library.define(
        f"torchvision::{unused}", "(Tensor boxes, Tensor scores, float iou) -> Tensor"
    )

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
