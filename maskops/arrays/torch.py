"""torch tensors."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from maskops.arrays.library import (
    HOST,
    Array,
    Device,
    Layout,
    Library,
    ScratchAllocator,
    row_and_column_strides,
)
from maskops.arrays.lookup import adopted, optional_signature, to_numpy
from maskops.arrays.streams import Streams
from maskops.runtime import internals, process
from maskops.runtime.internals import (
    DUAL_LEVEL,
    count_dispatch_modes,
    has_function_mode,
    is_in_func_transform,
    is_jit_tracing,
    pre_dispatch_mode,
)

_GPU = "hip" if torch.version.hip else "cuda"
_PHILOX_STEP = 4  # torch takes offsets in multiples of this.
_generator_lock = threading.Lock()
_forward_ad_state = vars(forward_ad)


@cache
def _device(device: torch.device) -> Device:
    return Device(_GPU if device.type == "cuda" else device.type, device.index or 0)


@cache
def torch_device(device: Device) -> torch.device:
    if device.kind in ("cpu", "meta"):
        return torch.device(device.kind)
    return torch.device("cuda" if device.kind == _GPU else device.kind, device.ordinal)


def records_gradients(tensor: Array) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    is_dual = getattr(forward_ad, DUAL_LEVEL) >= 0
    return is_dual and forward_ad.unpack_dual(tensor).tangent is not None


def forbid(logits: Array, marks: Array) -> None:
    """Masks where `marks` is not 0, through an operation that autograd and torch.func know."""
    logits.masked_fill_(marks != 0, -math.inf)


class TorchStreams(Streams):
    pinned_library = "torch"

    def __init__(self, device: Device) -> None:
        super().__init__(device, LIBRARY.stream_getter(device))
        self._device = torch_device(device)
        self._by_handle: dict[Hashable, Any] = {}
        # torch shares a few streams between all callers, and few ask for a high priority.
        self._second = torch.cuda.Stream(self._device, priority=-1)

    def current(self) -> Any:
        handle = self._current_handle()
        stream = self._by_handle.get(handle)
        if stream is None:  # Making the object costs as much as a launch.
            stream = torch.cuda.current_stream(self._device)
            process.remember(self._by_handle, handle, stream)
        return stream

    def is_idle(self) -> bool:
        return self.current().query()

    def record(self) -> Callable[[], bool]:
        return self.current().record_event().query

    def finish(self) -> None:
        self.current().record_event().synchronize()

    def copies_with_threads(self) -> bool:
        return torch.get_num_threads() > 1

    def pinned_copy(
        self, array: Array, rows: list[int] | None = None, alone: bool = False
    ) -> Array:
        source = array if type(array) is torch.Tensor else adopted(array, LIBRARY, HOST)
        if source.dtype == torch.uint32:  # Few of torch's operations take it.
            source = source.view(torch.int32)
        shape = source.shape if rows is None else (len(rows), source.shape[1])
        pinned = torch.empty(shape, dtype=source.dtype, device="cpu", pin_memory=True)
        if alone or process.has_forked:  # torch's copies use OpenMP, which hangs after a fork.
            pinned.numpy()[...] = source.numpy()[... if rows is None else rows]
        elif rows is None:
            pinned.copy_(source)
        else:
            torch.index_select(source, 0, torch.from_numpy(np.array(rows, np.int64)), out=pinned)
        return pinned

    def upload(self, array: Array, ahead: bool) -> Array:
        source = array if type(array) is torch.Tensor else adopted(array, LIBRARY, HOST)
        if not ahead:
            return source.to(self._device, non_blocking=True)
        current = self.current()
        with torch.cuda.stream(self._second):
            uploaded = source.to(self._device, non_blocking=True)
        current.wait_stream(self._second)
        uploaded.record_stream(current)
        return uploaded


_streams = cache(TorchStreams)


class TorchLibrary(Library):
    name = "torch"
    module = torch
    address = staticmethod(torch.Tensor.data_ptr)
    mark_written = staticmethod(internals.increment_version)

    @staticmethod
    def signature(array: Array) -> Hashable:
        may_record = array.requires_grad or _forward_ad_state[DUAL_LEVEL] >= 0
        gradients = may_record and records_gradients(array)
        return array.shape, array.stride(), array.dtype, array.device, gradients, array.is_neg()

    @staticmethod
    def pair_signature(logits: Array, bitmask: Array) -> Hashable:
        # Written out flat, as each Python call here costs a percent of the whole.
        if (
            count_dispatch_modes()
            or is_in_func_transform()
            or is_jit_tracing()
            or _forward_ad_state[DUAL_LEVEL] >= 0
            or (has_function_mode() and pre_dispatch_mode())
            or (logits.requires_grad and torch.is_grad_enabled())
        ):
            return None
        if type(bitmask) is type(logits):
            return (
                logits.shape, logits.dtype, logits.get_device(),
                logits.is_contiguous() or logits.stride(),
                bitmask.shape, bitmask.dtype, bitmask.get_device(),
                bitmask.is_contiguous() or bitmask.stride(),
            )  # fmt: skip
        return (
            logits.shape, logits.stride(), logits.dtype, logits.get_device(),
            optional_signature(bitmask),
        )  # fmt: skip

    def lacks_memory(self, array: Array) -> bool:
        return not array.is_meta and array.data_ptr() <= array.storage_offset() * array.itemsize

    def is_traced(self, array: Array) -> bool:
        is_recorded = count_dispatch_modes() or (has_function_mode() and pre_dispatch_mode())
        return bool(is_recorded or is_in_func_transform() or is_jit_tracing())

    def layout(self, array: Array) -> Layout:
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"got a {array.layout} or nested tensor; expected a dense one")
        itemsize = array.element_size()
        row_stride, column_stride = row_and_column_strides(array.stride())
        return Layout(
            self,
            _device(array.device),
            str(array.dtype).removeprefix("torch."),
            itemsize,
            array.shape[-1] if array.ndim else 1,
            row_stride * itemsize,
            column_stride * itemsize,
            # A lazily negated view would show the -inf that we store as +inf.
            writable=not array.is_neg(),
            records_gradients=records_gradients(array),
        )

    def adopt(self, array: Array, source: Layout, device: Device) -> Array:
        if source.library is not self:
            shareable = source.writable and all(
                stride >= 0 and stride % source.itemsize == 0 for stride in array.strides
            )
            array = array if shareable else array.copy()
            array = torch.from_numpy(array) if source.device == HOST else torch.from_dlpack(array)
        if source.device == HOST and device.is_gpu:
            streams = self.streams(device)
            with streams.host_work():
                uploaded = streams.upload(streams.pinned_copy(array), ahead=not streams.is_idle())
            return uploaded if uploaded.dtype == array.dtype else uploaded.view(array.dtype)
        return array if source.device == device else array.to(torch_device(device))

    def to_numpy(self, array: Array) -> Array:
        """bfloat16, which NumPy lacks, comes back as its bits."""
        if array.dtype == torch.bfloat16:
            array = array.view(torch.int16)
        if array.is_cuda:
            # An event, because the first call must pass torch.cuda.set_sync_debug_mode too.
            stream = torch.cuda.current_stream(array.device)
            array = array.to("cpu", non_blocking=True)
            stream.record_event().synchronize()
        return array.numpy(force=True)

    def vector_test(self, device: Device, dtypes: tuple[str, ...]) -> Callable[[Any, int], bool]:
        accepted, tensor = {getattr(torch, name) for name in dtypes}, torch.Tensor
        ordinal = -1 if device == HOST else device.ordinal
        return lambda value, length: (
            type(value) is tensor
            and value.dtype in accepted
            and (value.is_cpu if ordinal < 0 else value.get_device() == ordinal)
            and value.stride() == (1,)
            and value.numel() == length
        )

    def cast(self, array: Array, dtype: str) -> Array:
        return array.detach().to(getattr(torch, dtype))

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def allocator(self, dtype: str, device: Device) -> Callable[[Any], Array]:
        return self.empty((0,), dtype, device).new_empty  # Quicker than parsing keywords.

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=torch_device(device))

    def scratch_allocator(self, device: Device) -> ScratchAllocator:
        with_tensors = super().scratch_allocator(device)
        if not device.is_gpu:
            return with_tensors
        allocate, free, current = (
            internals.raw_alloc,
            internals.raw_free,
            internals.current_cuda_device,
        )

        def run(size: int, stream: int, use: Callable[..., None], *rest: Any) -> None:
            """The same allocator, without the cost of a tensor."""
            if current() != device.ordinal:
                return with_tensors(size, stream, use, *rest)
            address = allocate(size, stream)
            try:
                return use(address, stream, *rest)
            finally:
                free(address)

        return run

    def full(self, shape: tuple[int, ...], value: float, dtype: str, device: Device) -> Array:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=torch_device(device))

    def arange(self, stop: int, device: Device) -> Array:
        return torch.arange(stop, dtype=torch.int32, device=torch_device(device))

    def row_maxima(self, rows: Array) -> Array:
        return rows.amax(1, keepdim=True)

    def sort(self, rows: Array) -> Array:
        # NumPy's vectorised sort is many times quicker.
        return torch.from_numpy(np.sort(to_numpy(rows))) if rows.is_cpu else rows.sort().values

    def stable_argsort(self, rows: Array) -> Array:
        return rows.argsort(dim=-1, stable=True)

    def take_along_rows(self, rows: Array, columns: Array) -> Array:
        return rows.gather(-1, columns.long())

    def widest_float(self, device: Device) -> str:
        return "float32" if device.kind == "mps" else "float64"

    def fresh_seed(self, device: Device) -> int | Array:
        if not device.is_gpu:
            return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        if self.is_capturing(device):
            return self.empty((1,), "int64", device).random_()  # Each replay draws a new one.
        # Moving the generator on by hand saves that kernel.
        generator = torch.cuda.default_generators[device.ordinal]
        with _generator_lock:
            offset = generator.get_offset()
            generator.set_offset(offset + _PHILOX_STEP)
        return hash((generator.initial_seed(), offset))

    def using(self, device: Device) -> AbstractContextManager[object]:
        return torch.cuda.device(device.ordinal) if device.is_gpu else nullcontext()

    @contextmanager
    def isolated(self, device: Device) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(internals.outside_torch_transforms())
            if device.is_gpu:
                stack.enter_context(self.using(device))
                stack.enter_context(self.streams(device).host_work())
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(priority=-1)))
            yield

    def stream_getter(self, device: Device) -> Callable[[], int]:
        if not device.is_gpu:
            return super().stream_getter(device)
        return partial(internals.raw_cuda_stream, device.ordinal)

    def streams(self, device: Device) -> Streams:
        return _streams(device)

    def is_capturing(self, device: Device) -> bool:
        if device.kind != _GPU:
            return False
        if internals.current_cuda_device() == device.ordinal:  # Switching costs more than asking.
            return torch.cuda.is_current_stream_capturing()
        with self.using(device):
            return torch.cuda.is_current_stream_capturing()

    def current_gpu(self) -> Device | None:
        return Device(_GPU, torch.cuda.current_device()) if torch.cuda.is_available() else None

    def device_name(self, device: Device) -> str:
        return torch.cuda.get_device_name(device.ordinal) if device.is_gpu else device.kind


LIBRARY = TorchLibrary()
