"""The `triton` backend."""

from __future__ import annotations

import struct
from functools import cache

import triton
import triton.language as tl

from maskops.backend import Chooser, Draw, Operation, Tile
from maskops.backends import triton_choose, triton_launch, triton_mask
from maskops.backends.gpu_backend import (
    CAREFUL_TILE,
    Form,
    GpuBackend,
    Kernel,
    MaskTile,
    feed_for,
    has_regular_words,
)
from maskops.backends.operands import NO_INDEX, Operands, packed
from maskops.layout import Array, Device
from maskops.rows import Selection
from maskops.spec import Spec

_MERGE_BLOCK = 1024
_PICK_BLOCK, _PICK_WARPS = 128, 8


_CHOOSE_TILES: list[Tile] = [(4,), (1,), (2,), (8,)]
"""The segments that one program, of one warp, summarises."""


def _bits_type(itemsize: int) -> tl.dtype:
    return getattr(tl, f"int{8 * itemsize}")


class TritonBackend(GpuBackend):
    device_kinds = ("cuda", "hip")
    emulator = "TRITON_INTERPRET" if triton.knobs.runtime.interpret else None
    mask_tiles = (
        MaskTile(4, 32, 2, 1),
        CAREFUL_TILE,
        MaskTile(4, 16, 1, 1),
        MaskTile(4, 32, 1, 1),
        MaskTile(4, 16, 2, 1),
        MaskTile(8, 16, 2, 1),
        MaskTile(4, 16, 4, 1),
        MaskTile(2, 32, 4, 1),
        MaskTile(4, 16, 8, 1),
        MaskTile(2, 32, 8, 1),
        MaskTile(2, 16, 16, 1),
    )

    def tiles(self, operation: Operation) -> list[Tile]:
        return _CHOOSE_TILES if operation == "choose" else super().tiles(operation)

    def mask_kernel(self, device: Device, itemsize: int, tile: MaskTile, form: Form) -> Kernel:
        return triton_launch.load(
            device,
            triton_mask.mask_logits,
            tile.warps,
            BITS=_bits_type(itemsize),
            STEP_WORDS=tile.warps * tile.step_words,
            STEPS=tile.steps,
            BLENDS=tile.blends,
            REGULAR=form >= Form.REGULAR,
            PLAIN=form == Form.PLAIN,
        )

    def prepare_choose(self, spec: Spec, tile: Tile) -> Chooser:
        return _FusedChooser(spec, *tile)


class _FusedChooser:
    def __init__(self, spec: Spec, steps: int) -> None:
        self._layout = layout = spec.logits
        self._words = spec.bitmask.width
        self._feed = feed_for(spec, reads_every_row=True)
        types = {"DTYPE": getattr(tl, layout.dtype), "BITS": _bits_type(layout.itemsize)}
        load, device = triton_launch.load, layout.device
        is_dense = layout.column_stride == layout.itemsize
        self._has_whole_packs = (
            is_dense and (layout.row_stride | layout.width * layout.itemsize) % 16 == 0
        )

        @cache
        def summariser(whole_packs: bool) -> Kernel:
            # 64 registers keep a multiprocessor full of one-warp programs.
            registers = 64 if whole_packs and layout.itemsize <= 4 else None
            return load(
                device, triton_choose.summarise_segments, 1, registers, **types, STEPS=steps,
                DENSE=is_dense, WHOLE_PACKS=whole_packs,
                REGULAR=whole_packs and has_regular_words(spec),
            )  # fmt: skip

        self._summariser = summariser
        summariser(self._has_whole_packs)
        self._pick = load(
            device,
            triton_choose.pick_tokens,
            _PICK_WARPS,
            **types,
            BLOCK=_PICK_BLOCK,
            OVERLAPS=triton_launch.overlaps_launches(device),
        )
        if spec.indices or spec.bitmask_indices:
            self._merge = load(device, triton_choose.merge_masks, 4, BLOCK=_MERGE_BLOCK)
        self._blocks = -(-layout.width // (triton_choose.SEGMENT.value * steps))
        self._segments = self._blocks * steps
        self._summary_bytes = 2 * self._segments * max(4, layout.itemsize)

    def __call__(self, logits: Array, bitmask: Array, selection: Selection, draw: Draw) -> Array:
        library, device, rows = self._layout.library, self._layout.device, selection.logits_rows
        merges = selection.rows is not None
        merged_bytes = 8 + 4 * self._words if merges else 0
        ids = library.empty((rows,), "int64", device)
        scratch = library.empty((rows * (self._summary_bytes + merged_bytes),), "uint8", device)
        summaries = library.address(scratch)
        temperature, seed = draw
        if isinstance(temperature, float):
            heat = (0, *struct.unpack("i", struct.pack("f", temperature)))
        else:
            heat = (library.address(temperature), 0)
        shared = (self._layout.width, summaries, self._segments, *heat)
        noise = (0, seed) if isinstance(seed, int) else (library.address(seed), 0)

        def run(stream: int, operands: Operands) -> None:
            if merges:
                operands = self._merged(stream, operands, summaries + rows * self._summary_bytes)
            summarise = self._summariser(self._has_whole_packs and operands[0] % 16 == 0)
            arguments = packed(operands + shared)
            summarise(stream, self._blocks, rows, arguments)
            self._pick(stream, 1, rows, arguments + packed((*noise, library.address(ids))))

        self._feed(run, logits, bitmask, selection)
        return ids

    def _merged(self, stream: int, operands: Operands, merged_rows: int) -> Operands:
        """Choosing asks which mask a row has, and `indices` answers the reverse question."""
        logits, _, _, rows, *_, row_stride, column_stride, columns, _, _, words, offset = operands
        merged = merged_rows + 8 * rows
        self._merge(
            stream, words // _MERGE_BLOCK + 1, rows, packed((*operands, merged, merged_rows))
        )
        return (
            logits, merged, rows, rows, rows, *NO_INDEX, merged_rows, 8, 8,
            row_stride, column_stride, columns, 4 * words, 4, words, offset,
        )  # fmt: skip


BACKEND = TritonBackend()
