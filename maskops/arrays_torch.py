"""torch tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import torch
from torch.autograd import forward_ad

from maskops.arrays import library_of
from maskops.layout import HOST, Array, Device, Glance, Layout, Library, row_and_column_strides

_GPU = "hip" if torch.version.hip else "cuda"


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
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class TorchLibrary(Library):
    name = "torch"
    module = torch
    address = staticmethod(torch.Tensor.data_ptr)
    mark_written = staticmethod(torch._C._increment_version)

    @staticmethod
    def glance(array: Array) -> Glance:
        shape = array.shape
        rows, width = shape if len(shape) == 2 else (1, array.numel())
        recording = records_gradients(array)
        key = (array.device, array.dtype, width, array.stride(), recording, array.is_neg())
        return rows, width, key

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

    def adopt(self, array: Array, device: Device) -> Array:
        source = library_of(array)
        if source is not self:
            layout = source.layout(array)
            shareable = layout.writable and all(
                stride >= 0 and stride % layout.itemsize == 0 for stride in array.strides
            )
            array = array if shareable else array.copy()
            array = torch.from_numpy(array) if layout.device == HOST else torch.from_dlpack(array)
        target = torch_device(device)
        if array.is_cpu and target.type == "cuda":
            # torch's pinned allocator keeps the block until the stream has read it.
            staged = torch.empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=True)
            return staged.copy_(array).to(target, non_blocking=True)
        return array.to(target)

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

    def cast(self, array: Array, dtype: str) -> Array:
        return array.detach().to(getattr(torch, dtype))

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=torch_device(device))

    def using(self, device: Device) -> AbstractContextManager[object]:
        return torch.cuda.device(device.ordinal) if device.kind == _GPU else nullcontext()

    @contextmanager
    def side_stream(self, device: Device) -> Iterator[None]:
        if device.kind != _GPU:
            yield
            return
        with self.using(device), torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield

    def stream_getter(self, device: Device) -> Callable[[], int]:
        if device.kind != _GPU:
            return super().stream_getter(device)
        # torch.cuda.current_stream() costs as much as the launch.
        return partial(torch._C._cuda_getCurrentRawStream, device.ordinal)

    def is_capturing(self, device: Device) -> bool:
        if device.kind != _GPU:
            return False
        if torch._C._cuda_getDevice() == device.ordinal:  # Switching costs more than asking.
            return torch.cuda.is_current_stream_capturing()
        with self.using(device):
            return torch.cuda.is_current_stream_capturing()

    def current_gpu(self) -> Device | None:
        return Device(_GPU, torch.cuda.current_device()) if torch.cuda.is_available() else None

    def device_name(self, device: Device) -> str:
        return torch.cuda.get_device_name(device.ordinal) if device.kind == _GPU else device.kind


LIBRARY = TorchLibrary()
