"""The `torch-compile` backend: tensor operations, for any torch device."""

from __future__ import annotations

import torch

from maskops.arrays_torch import LIBRARY
from maskops.backend import Backend, Masker, Tile
from maskops.backends.torch_blend import Blender
from maskops.backends.uploads import upload
from maskops.bitmask import pack_token_bitmask, word_count
from maskops.layout import Array
from maskops.rows import DeviceIndex, Selection
from maskops.spec import Spec


class TorchCompileBackend(Backend):
    records_gradients = starts_slowly = True

    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.library is LIBRARY else ["needs logits that are a torch tensor"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        layout, blend = spec.logits, Blender(spec)
        integers = getattr(torch, f"int{8 * layout.itemsize}")
        has_host_inputs = bool(spec.host_inputs)
        is_ready = spec.bitmask.library is LIBRARY and spec.bitmask.dtype == "int32"

        def mask(logits: Array, bitmask: Array, selection: Selection) -> None:
            placed = selection
            if has_host_inputs or selection.rows is not None:
                bitmask, placed = upload(spec, bitmask, selection)
            words = bitmask if is_ready else LIBRARY.adopt(bitmask, layout.device).view(torch.int32)
            logits = logits if logits.ndim == 2 else logits[None]
            words = words if words.ndim == 2 else words[None]
            if selection.rows is None and selection.mask_rows is None:
                blend(logits, _words_of_columns(words, spec))
                return
            rows, words = _selected(spec, words, placed, selection.is_checked)
            bits = logits.detach().view(integers)[:, : spec.columns]
            chosen = bits[rows]
            blend(chosen, words)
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
