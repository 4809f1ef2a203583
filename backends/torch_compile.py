"""The `torch-compile` backend: tensor operations, for any torch device."""

from __future__ import annotations

from functools import cache
from types import FunctionType

import torch

from maskops import state
from maskops.arrays_torch import LIBRARY, torch_device
from maskops.backend import Backend, Masker, Tile
from maskops.backends.uploads import upload
from maskops.bitmask import pack_token_bitmask, word_count
from maskops.layout import Array, Device
from maskops.rows import DeviceIndex, Selection
from maskops.spec import Spec


def _blend(bits: Array, words: Array, bit_values: Array, fill: Array) -> None:
    """`bits` has one more axis than `words`. As integers, NaNs keep their payloads."""
    bits.copy_(torch.where(words[..., None] & bit_values != 0, bits, fill))


class _Blender:
    """`_blend` for one dtype and device, compiled for the two forms that cover every batch."""

    def __init__(self, device: Device, dtype: torch.dtype, fill: int) -> None:
        self._device = target = torch_device(device)
        self._dtype = dtype
        self._bit_values = 1 << torch.arange(32, dtype=torch.int32, device=target)
        self._fill = torch.full((1,), fill, dtype=dtype, device=target)
        self._graphs: dict[int, Array] = {}

    def prepare(self, word_axes: int) -> None:
        """Compiles on scratch, with sizes that share no value for dynamo to specialise on."""
        if word_axes in self._graphs or self._device.type == "meta":
            return
        # A code object of its own keeps each graph clear of dynamo's recompile limit.
        function = FunctionType(_blend.__code__.replace(), globals(), _blend.__name__)
        graph = torch.compile(function, dynamic=True, fullgraph=True)
        rows, words = (37, 4001) if word_axes == 2 else (1, 40_001)
        with torch.inference_mode(False):
            bits = torch.zeros(rows, 32 * words + 7, dtype=self._dtype, device=self._device)
            masks = torch.zeros(rows, words + 2, dtype=torch.int32, device=self._device)
            torch._dynamo.mark_static(self._bit_values)
        bits, masks = bits[:, : 32 * words].view(rows, words, 32), masks[:, :words]
        try:
            self._run(graph, *((bits, masks) if word_axes == 2 else (bits[0], masks[0])))
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            state.warn_once("eager", f"torch.compile does not work here ({cause}); running eagerly")
            graph = _blend
        self._graphs[word_axes] = graph

    def _run(self, graph: Array, bits: Array, words: Array) -> None:
        with torch.inference_mode(False), torch.no_grad():
            graph(_unattached(bits), _unattached(words), self._bit_values, self._fill)

    def __call__(self, bits: Array, words: Array, *, eagerly: bool) -> None:
        rows, whole = len(bits), bits.shape[1] // 32
        if whole < words.shape[1]:
            tail = bits[:, 32 * whole :]
            _blend(tail, words[:, whole], self._bit_values[: tail.shape[1]], self._fill)
            bits, words = bits[:, : 32 * whole], words[:, :whole]
        groups = bits.unflatten(1, (whole, 32))
        if groups.is_contiguous() and words.is_contiguous():
            groups, words = groups.view(rows * whole, 32), words.view(rows * whole)
        graph = self._graphs.get(words.ndim)
        if eagerly or graph is None or whole < 2 or groups.stride(-1) != 1 or words.stride(-1) != 1:
            _blend(groups, words, self._bit_values, self._fill)
        else:
            self._run(graph, groups, words)


def _unattached(view: Array) -> Array:
    """The same memory as a plain tensor, since dynamo would guard on a view's base and mode."""
    storage = view.untyped_storage()
    plain = torch.empty(0, dtype=view.dtype, device=view.device)
    return plain.set_(storage, view.storage_offset(), view.shape, view.stride())


_blender = cache(_Blender)


class TorchCompileBackend(Backend):
    records_gradients = True

    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.library is LIBRARY else ["needs logits that are a torch tensor"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        layout = spec.logits
        integers = getattr(torch, f"int{8 * layout.itemsize}")
        with torch.inference_mode(False):
            blend = _blender(layout.device, integers, spec.fill - 256**layout.itemsize)
        # A backward pass dwarfs the mask, so gradients are not worth a compile's wait.
        eagerly = layout.records_gradients
        if spec.columns >= 64 and not eagerly:
            blend.prepare(word_axes=1)
            flat = layout.contiguous(spec.columns), spec.bitmask.contiguous(spec.columns // 32)
            if flat != (layout, spec.bitmask) or spec.columns % 32 or spec.vocab_offset:
                blend.prepare(word_axes=2)

        def mask(logits: Array, bitmask: Array, selection: Selection) -> None:
            bits = torch.atleast_2d(logits.detach().view(integers))[:, : spec.columns]
            is_checked = selection.is_checked
            bitmask, selection = upload(spec, bitmask, selection)
            words = torch.atleast_2d(LIBRARY.adopt(bitmask, layout.device).view(torch.int32))
            if selection.rows is None and selection.mask_rows is None:
                blend(bits, _words_of_columns(words, spec), eagerly=eagerly)
                return
            rows, words = _selected(spec, words, selection, is_checked)
            chosen = bits[rows]
            blend(chosen, words, eagerly=eagerly)
            bits[rows] = chosen

        def mask_with_gradients(logits: Array, bitmask: Array, selection: Selection) -> None:
            from maskops.torch_ops import mask_recording_gradients

            mask_recording_gradients(logits, lambda marks: mask(marks, bitmask, selection))

        return mask_with_gradients if layout.records_gradients else mask


def _words_of_columns(words: Array, spec: Spec) -> Array:
    """Words whose first bit is column 0's, with zeros past the bitmask's end."""
    (first, shift), count = divmod(spec.vocab_offset, 32), word_count(spec.columns)
    needed = count + (shift > 0)
    if first or words.shape[1] != needed:
        words = words[:, first : first + needed]
    if words.shape[1] < needed:
        words = torch.cat([words, words.new_zeros(len(words), needed - words.shape[1])], dim=1)
    if shift:
        words = (words[:, :-1] >> shift) & (2 ** (32 - shift) - 1) | words[:, 1:] << (32 - shift)
    return words


def _selected(
    spec: Spec, words: Array, selection: Selection, is_checked: bool
) -> tuple[Array, Array]:
    """The logits rows to rewrite, and the words for each."""
    rows, mask_rows = (
        LIBRARY.adopt(index.array, spec.logits.device) if isinstance(index, DeviceIndex) else None
        for index in (selection.rows, selection.mask_rows)
    )
    rows = torch.arange(selection.entries, device=words.device) if rows is None else rows
    mask_rows = rows if mask_rows is None else mask_rows
    if is_checked:
        return rows, _words_of_columns(words[mask_rows], spec)

    # Dropping the bad entries would need their count on the host, so they repeat a good one.
    # With no good one, row 0 is given its own bits again.
    is_good = (rows >= 0) & (rows < selection.logits_rows)
    is_good &= (mask_rows >= 0) & (mask_rows < selection.bitmask_rows)
    good = is_good.to(torch.uint8).argmax(0, keepdim=True)
    rows, mask_rows = (
        torch.where(is_good, index, index[good] * is_good[good]) for index in (rows, mask_rows)
    )
    words = torch.where(is_good[good], _words_of_columns(words[mask_rows], spec), -1)
    if spec.rows_may_collide:
        shifts = torch.arange(32, dtype=torch.int32, device=words.device)
        forbidden = (~words[..., None] >> shifts & 1).flatten(1)
        counts = forbidden.new_zeros(selection.logits_rows, forbidden.shape[1])
        words = pack_token_bitmask(counts.index_add_(0, rows, forbidden)[rows] == 0)
    return rows, words


BACKEND = TorchCompileBackend()
