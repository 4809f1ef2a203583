"""The compiled core of `torch-compile`: whole rows against words that start at column 0."""

from __future__ import annotations

import warnings
from functools import cache

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from maskops.arrays.library import Array, Device
from maskops.arrays.torch import LIBRARY, torch_device
from maskops.contract.spec import Spec
from maskops.runtime import internals
from maskops.runtime.process import warn_once

_MOST_ELEMENTS = 2**30
"""The graphs index in 32 bits."""


def _blend(lanes: Array, words: Array, bit_values: Array, fill: Array) -> None:
    """`lanes` has one more axis than `words`. As integers, NaNs keep their payloads."""
    keep = -(words[..., None] & bit_values != 0).to(lanes.dtype)
    lanes.copy_((lanes ^ fill) & keep ^ fill)


def _blend_pairs(lanes: Array, words: Array, bit_values: Array, fill: Array) -> None:
    """Two 16-bit logits in each int32, since inductor has no vector code for int16."""
    low = torch.where(words[..., None] & bit_values != 0, lanes, fill)
    high = torch.where(words[..., None] >> 1 & bit_values != 0, lanes, fill)
    lanes.copy_(low & 0xFFFF | high & -0x10000)


class _Kernel:
    """A blend for one device and dtype, with `group` logits in a lane."""

    def __init__(self, device: Device, itemsize: int, fill: int, group: int) -> None:
        self.dtype = getattr(torch, f"int{8 * itemsize * group}")
        self._width, self._device = 32 // group, torch_device(device)
        self._function = _blend if group == 1 else _blend_pairs
        self._graphs: dict[bool, Array] = {}
        lane = int.from_bytes(fill.to_bytes(itemsize, "little") * group, "little", signed=True)
        with torch.inference_mode(False):
            self.bit_values = 1 << torch.arange(
                0, 32, group, dtype=torch.int32, device=self._device
            )
            self.fill = torch.full((1,), lane, dtype=self.dtype, device=self._device)
        if self.fill.is_cuda:
            LIBRARY.to_numpy(self.fill)  # Finished now, for whichever stream reads them.

    def _traced(self, lanes: Array, words: Array, bit_values: Array, fill: Array) -> tuple[()]:
        int(bit_values.shape[0])  # Fixes the innermost size, which would otherwise be symbolic.
        self._function(lanes, words, bit_values, fill)
        return ()

    def compile(self, is_flat: bool) -> None:
        """One graph serves every contiguous batch, and one every batch with gaps between rows.

        They go straight to inductor, as dynamo's guards would double the time of a call.
        """
        if is_flat in self._graphs or self._device.type == "meta":
            return
        # Sizes that share no value to be mistaken for one another, and as large as real ones.
        rows, whole = (1, 250_007) if is_flat else (37, 4001)
        try:
            # Under -W error, torch's own warnings would stop the compile.
            with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
                warnings.simplefilter("ignore")
                lanes = torch.empty(
                    rows, self._width * whole + 6, dtype=self.dtype, device=self._device
                )
                words = torch.empty(rows, whole + 2, dtype=torch.int32, device=self._device)
                lanes, words = lanes[:, :-6].unflatten(1, (whole, -1)), words[:, :-2]
                if is_flat:
                    lanes, words = lanes[0], words[0]
                arrays = lanes.detach(), words.detach(), self.bit_values, self.fill
                traced = make_fx(lambda *given: self._traced(*given), tracing_mode="symbolic")(
                    *arrays
                )
                inputs = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
                graph = internals.inductor_compile(traced, inputs)
                graph(*arrays)  # Loads the kernel now, not at the first request.
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            warn_once("eager", f"torch.compile does not work here ({cause}); running eagerly")
            return
        self._graphs[is_flat] = graph

    def __call__(self, logits: Array, words: Array) -> None:
        """Takes rows of exactly 32 logits for each word."""
        lanes, rows = logits.detach().view(self.dtype), logits.shape[0]
        step = max(1, _MOST_ELEMENTS // max(lanes.stride(0), words.stride(0), 1))
        if rows > step:
            for start in range(0, rows, step):
                self(logits[start : start + step], words[start : start + step])
            return
        is_flat = lanes.is_contiguous() and words.is_contiguous()
        if is_flat:
            lanes, words = lanes.view(-1, self._width), words.view(-1)
        else:
            lanes = lanes.view(rows, -1, self._width)
        self._graphs.get(is_flat, self._function)(lanes, words, self.bit_values, self.fill)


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
            1 < self._whole < _MOST_ELEMENTS // 32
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
            kernel = self._paired if self._paired and is_even else single
            if logits.shape[1] == 32 * whole:
                kernel(logits, words)
            else:
                kernel(logits[:, : 32 * whole], words[:, :whole])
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
