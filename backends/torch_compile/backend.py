"""Masking in tensor operations, for any torch device."""

from __future__ import annotations

import torch

from maskops.arrays.library import Array, as_rows
from maskops.arrays.torch import LIBRARY, forbid
from maskops.backends.staging import staged
from maskops.backends.torch_compile.blend import Blender
from maskops.backends.words import signed_words, words_from
from maskops.contract.backend import Backend, Masker, Tile
from maskops.contract.selection import DeviceIndex, Selection
from maskops.contract.spec import Spec


class TorchCompileBackend(Backend):
    records_gradients = starts_slowly = True

    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.logits.library is LIBRARY else ["needs logits that are a torch tensor"]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        mask = staged(spec, _masker, takes_addresses=False)

        def mask_with_gradients(logits: Array, bitmask: Array, selection: Selection) -> None:
            marks = torch.zeros_like(logits, memory_format=torch.contiguous_format)
            mask(marks, bitmask, selection)
            forbid(logits, marks)

        return mask_with_gradients if spec.logits.records_gradients else mask


def _masker(spec: Spec) -> Masker:
    blend, integers = Blender(spec), getattr(torch, f"int{8 * spec.logits.itemsize}")

    def mask(logits: Array, bitmask: Array, selection: Selection) -> None:
        logits, words = as_rows(logits), signed_words(LIBRARY, as_rows(bitmask))
        if not spec.has_indices:
            words = (
                words[: selection.entries] if selection.bitmask_rows > selection.entries else words
            )
            blend(logits, _words_of_columns(words, spec))
            return
        rows, words = _selected(spec, words, selection)
        bits = logits.detach().view(integers)[:, : spec.columns]
        chosen = bits[rows]
        blend(chosen, words)
        bits[rows] = chosen

    return mask


def _words_of_columns(words: Array, spec: Spec) -> Array:
    return words_from(LIBRARY, spec.logits.device, words, spec.vocab_offset, spec.columns)


def _selected(spec: Spec, words: Array, selection: Selection) -> tuple[Array, Array]:
    """The logits rows to rewrite, and the words for each."""
    rows, mask_rows = (i.array if isinstance(i, DeviceIndex) else None for i in selection[3:])
    rows = torch.arange(selection.entries, device=words.device) if rows is None else rows
    mask_rows = rows if mask_rows is None else mask_rows
    if not spec.has_unchecked_indices:
        return rows, _words_of_columns(words[mask_rows], spec)

    # Dropping the skipped entries would need their count on the host, so they repeat another.
    # If all are skipped, row 0 is given its own bits again.
    is_used = (rows >= 0) & (rows < selection.logits_rows) & (mask_rows != -1)
    used = is_used.to(torch.uint8).argmax(0, keepdim=True)
    rows, mask_rows = (
        torch.where(is_used, index, index[used] * is_used[used]) for index in (rows, mask_rows)
    )
    exists = (mask_rows >= 0) & (mask_rows < selection.bitmask_rows)
    words = words if len(words) else words.new_zeros(1, words.shape[1])
    words = _words_of_columns(words[mask_rows * exists] * exists[:, None], spec)
    words = torch.where(is_used[used], words, -1)
    if spec.rows_may_collide:
        shifts = torch.arange(32, dtype=torch.int32, device=words.device)
        forbidden = ~words[..., None] >> shifts & 1
        bans = forbidden.new_zeros(selection.logits_rows, *forbidden.shape[1:])
        is_allowed = bans.index_add_(0, rows, forbidden)[rows] == 0
        words = (is_allowed.int() << shifts).sum(-1, dtype=torch.int32)
    return rows, words


BACKEND = TorchCompileBackend()
