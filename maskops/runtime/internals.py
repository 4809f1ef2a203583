"""Every private name of another library that maskops uses.

Each either has no public form, or one that costs a large share of a call. A name is looked up at
its first use, and where a release has dropped it the public form takes over.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any


def _find(path: str) -> Any:
    module, _, attributes = path.partition(":")
    return attrgetter(attributes)(import_module(module))


def _current_stream(ordinal: int) -> int:
    return _find("torch:cuda.current_stream")(ordinal).cuda_stream


def _allocate(size: int, stream: int) -> int:
    return _find("torch:cuda.caching_allocator_alloc")(size, stream=stream)


NAMES: dict[str, tuple[str, str | Callable[..., Any] | None]] = {
    # Our name: the private name, and the public form if there is one.
    "raw_cuda_stream": ("torch:_C._cuda_getCurrentRawStream", _current_stream),
    "current_cuda_device": ("torch:_C._cuda_getDevice", "torch:cuda.current_device"),
    "raw_alloc": ("torch:_C._cuda_cudaCachingAllocator_raw_alloc", _allocate),
    "raw_free": (
        "torch:_C._cuda_cudaCachingAllocator_raw_delete",
        "torch:cuda.caching_allocator_delete",
    ),
    "increment_version": ("torch:_C._increment_version", "torch:autograd.graph.increment_version"),
    "is_jit_tracing": ("torch:_C._is_tracing", "torch:jit.is_tracing"),
    "count_dispatch_modes": ("torch:_C._len_torch_dispatch_stack", None),
    "has_function_mode": ("torch:_C._is_torch_function_mode_enabled", None),
    "is_in_func_transform": ("torch:_C._are_functorch_transforms_active", None),
    "without_func_transforms": ("torch:_C._DisableFuncTorch", None),
    "without_dispatch_modes": ("torch.utils._python_dispatch:_disable_current_modes", None),
    "pre_dispatch_mode": ("torch._ops:_get_current_dispatch_mode_pre_dispatch", None),
    "torch_library_path": ("torch:_C.__file__", None),
    "dynamo_frames": ("torch:_C._dynamo.eval_frame", None),
    "dynamo_config": ("torch._dynamo:config", None),
    "inductor_compile": ("torch._inductor:compile", None),
    "vllm_mask_kernel": (
        "vllm.v1.worker.gpu.structured_outputs:_apply_grammar_bitmask_kernel",
        None,
    ),
    "sglang_sync_token_ids": ("sglang.srt.layers.sampler:Sampler._sync_token_ids_across_tp", None),
    "spin_gpu": ("torch:cuda._sleep", None),
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    private, public = NAMES[name]
    try:
        value = _find(private)
    except (ImportError, AttributeError):
        if public is None:
            raise
        value = _find(public) if isinstance(public, str) else public
    globals()[name] = value
    return value


def variable_reader(name: str) -> Callable[[], object]:
    """Gives something that changes when an environment variable does.

    os.environ.get costs a tenth of a whole call, and the dictionary behind it almost nothing.
    """
    return partial(getattr(os.environ, "_data", os.environ).get, os.environ.encodekey(name))


def is_compiling() -> bool:
    """True in code that torch.compile traces. Unlike torch's own, it needs no import of torch."""
    return False


is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def keep_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Like torch.compiler.disable, but with no wrapper for every eager call to pay for."""
    frames = sys.modules[__name__].dynamo_frames
    skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip_all)


DUAL_LEVEL = "_current_level"
"""The attribute of torch.autograd.forward_ad that is -1 unless forward-mode autograd is on."""


def outside_torch_transforms() -> ExitStack:
    """Inside this context, new tensors are plain ones."""
    this, stack = sys.modules[__name__], ExitStack()
    stack.enter_context(this.without_func_transforms())
    stack.enter_context(this.without_dispatch_modes())
    return stack


def numpy_address(array: Any, pointer_at: Any = ctypes.c_size_t.from_address) -> int:
    """The first field of NumPy's C struct; `array.ctypes.data` takes five times as long."""
    return pointer_at(id(array) + object.__basicsize__).value
