"""The compiled core of `torch-compile`: whole rows against words that start at column 0."""

from __future__ import annotations

import warnings
from functools import cache
from types import FunctionType

import torch

from maskops import state
from maskops.arrays_torch import LIBRARY, torch_device
from maskops.layout import Array, Device
from maskops.spec import Spec


def _blend(lanes: Array, words: Array, bit_values: Array, fill: Array) -> None:
    """`lanes` has one more axis than `words`. As integers, NaNs keep their payloads."""
    keep = -(words[..., None] & bit_values != 0).to(lanes.dtype)
    lanes.copy_((lanes ^ fill) & keep ^ fill)


def _blend_pairs(lanes: Array, words: Array, bit_values: Array, fill: Array) -> None:
    """Two 16-bit logits in each int32, since inductor has no vector code for int16."""
    low = torch.where(words[..., None] & bit_values != 0, lanes, fill)
    high = torch.where(words[..., None] >> 1 & bit_values != 0, lanes, fill)
    lanes.copy_(low & 0xFFFF | high & -0x10000)


def _window(tensor: Array, dtype: torch.dtype, offset: int, *geometry: tuple[int, ...]) -> Array:
    """Part of a tensor's memory as a tensor of its own: dynamo would guard on a view's base."""
    window = torch.empty(0, dtype=dtype, device=tensor.device)
    return window.set_(tensor.untyped_storage(), offset, *geometry)


class _Kernel:
    """A blend for one device and dtype, with `group` logits in a lane."""

    def __init__(self, device: Device, itemsize: int, fill: int, group: int) -> None:
        self.dtype = getattr(torch, f"int{8 * itemsize * group}")
        self._group, self._device = group, torch_device(device)
        self._function = _blend if group == 1 else _blend_pairs
        self._graphs: dict[bool, Array] = {}
        lane = int.from_bytes(fill.to_bytes(itemsize, "little") * group, "little", signed=True)
        with torch.inference_mode(), LIBRARY.side_stream(device):
            self.bit_values = 1 << torch.arange(
                0, 32, group, dtype=torch.int32, device=self._device
            )
            self.fill = torch.full((1,), lane, dtype=self.dtype, device=self._device)
            if self.fill.is_cuda:
                LIBRARY.to_numpy(self.fill)  # Finished now, for whichever stream reads them.

    def compile(self, is_flat: bool) -> None:
        """One graph serves every contiguous batch, and one every batch with gaps between rows."""
        if is_flat in self._graphs or self._device.type == "meta":
            return
        # A code object of its own keeps each graph clear of dynamo's recompile limit.
        code = self._function.__code__.replace(co_name=f"blend_{id(self)}_{is_flat}")
        torch._dynamo.mark_static(self.bit_values)
        # Sizes that share no value for dynamo to specialise on, and as large as real ones.
        rows, whole = 1 if is_flat else 37, 250_007 if is_flat else 4001
        lanes = torch.zeros(
            rows, 32 // self._group * whole + 7, dtype=self.dtype, device=self._device
        )
        words = torch.zeros(rows, whole + 2, dtype=torch.int32, device=self._device)
        try:
            with warnings.catch_warnings():  # Under -W error, torch's own would stop the compile.
                warnings.simplefilter("ignore")
                graph = torch.compile(FunctionType(code, globals()), dynamic=True)
                self._run(graph, is_flat, lanes, 0, lanes.stride(0), words, rows, whole)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            state.warn_once("eager", f"torch.compile does not work here ({cause}); running eagerly")
            graph = self._function
        self._graphs[is_flat] = graph

    def __call__(self, logits: Array, words: Array, rows: int, whole: int) -> None:
        row_stride = logits.stride(0)
        is_flat = rows == 1 or (row_stride == 32 * whole and words.stride(0) == whole)
        offset, row_stride = logits.storage_offset() // self._group, row_stride // self._group
        graph = self._graphs.get(is_flat, self._function)
        self._run(graph, is_flat, logits, offset, row_stride, words, rows, whole)

    def _run(
        self, graph: Array, is_flat: bool, logits: Array, offset: int, row_stride: int,
        words: Array, rows: int, whole: int,
    ) -> None:  # fmt: skip
        width = 32 // self._group
        shape: tuple[int, ...] = (rows * whole,) if is_flat else (rows, whole)
        strides = (width, 1) if is_flat else (row_stride, width, 1)
        word_strides = (1,) if is_flat else (words.stride(0), 1)
        with torch.inference_mode():  # One mode for every caller, or each would compile again.
            graph(
                _window(logits, self.dtype, offset, (*shape, width), strides),
                _window(words, torch.int32, words.storage_offset(), shape, word_strides),
                self.bit_values,
                self.fill,
            )


_kernel = cache(_Kernel)


class Blender:
    """Masks the first `spec.columns` columns of 2-D logits."""

    def __init__(self, spec: Spec) -> None:
        layout = spec.logits
        self._columns, self._whole = spec.columns, spec.columns // 32
        self._single = _kernel(layout.device, layout.itemsize, spec.fill, 1)
        has_pairs = layout.itemsize == 2 and layout.row_stride % 4 == 0
        self._paired = _kernel(layout.device, 2, spec.fill, 2) if has_pairs else None
        # A backward pass dwarfs the mask, so gradients are not worth a compile's wait.
        self._is_compiled = (
            self._whole > 1
            and layout.column_stride == layout.itemsize
            and not layout.records_gradients
        )
        if self._is_compiled:
            kernel = self._paired or self._single
            kernel.compile(is_flat=True)
            flat = layout.contiguous(32 * self._whole), spec.bitmask.contiguous(self._whole)
            if flat != (layout, spec.bitmask) or spec.vocab_offset:
                kernel.compile(is_flat=False)

    def __call__(self, logits: Array, words: Array) -> None:
        single, whole, done = self._single, self._whole, 0
        if self._is_compiled and words.stride(1) == 1 and logits.stride(1) == 1:
            is_even = (logits.storage_offset() | logits.stride(0)) % 2 == 0
            (self._paired if self._paired and is_even else single)(
                logits, words, len(logits), whole
            )
            done = whole
        if 32 * done == self._columns:
            return
        lanes = logits.detach().view(single.dtype)
        if done < whole:
            groups = lanes[:, : 32 * whole].unflatten(1, (whole, 32))
            _blend(groups, words[:, :whole], single.bit_values, single.fill)
        if rest := self._columns % 32:
            tail = lanes[:, 32 * whole : self._columns]
            _blend(tail, words[:, whole], single.bit_values[:rest], single.fill)
