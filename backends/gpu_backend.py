"""What the three GPU backends share: the shape of a launch, and of the masking kernel's tiles."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple, TypeAlias

from maskops.backend import Backend, Masker, Operation, Tile
from maskops.backends.operands import NO_INDEX, Feed, Operands, direct_feed, layout_operands, packed
from maskops.backends.uploads import uploading_feed
from maskops.layout import HOST, Array, Device
from maskops.rows import Selection
from maskops.spec import Spec

LINE_BYTES = 128
"""Kernels count a row from the cache line that holds its first logit, so that every 16-byte pack
is aligned whatever the row's address. The logits outside whole packs are stored one by one."""

MASK_PARAMETERS = 19
"""The `Operands`, then 64 bits of repeated -inf."""

GRID_ROWS = 65_535
_SECTOR_BYTES = 32
_pack_operands = struct.Struct(f"{MASK_PARAMETERS - 1}q").pack

Kernel: TypeAlias = Callable[[int, int, int, bytes], None]
"""Takes a stream, the blocks in a row, the rows, and the kernel's `packed` arguments."""


class MaskTile(NamedTuple):
    warps: int
    step_words: int
    """The bitmask words whose logits a warp has in flight at once."""
    steps: int
    """More steps scan a mostly open mask sooner; fewer write a dense one sooner."""
    blends: int
    """1: a mixed pack is loaded, blended and stored. 0: its forbidden logits are stored singly,
    which is quicker for small batches, and right for any stride and for colliding rows."""

    @property
    def words(self) -> int:
        return self.warps * self.step_words * self.steps


CAREFUL_TILE = MaskTile(4, 16, 1, 0)


class Form(IntEnum):
    """How much a kernel may assume. On an open mask, its first few instructions are the limit."""

    ANY = 0
    REGULAR = 1
    """Dense rows that start on a 32-byte sector and have regular words: no shifts or loose ends."""
    PLAIN = 2
    """Regular, with no indices and with the bitmask in the GPU's memory."""


def fold_rows(rows: int) -> tuple[int, int]:
    """The grid's y and z; a kernel's entry is `z * gridDim.y + y`."""
    if rows <= GRID_ROWS:
        return rows, 1
    layers = -(-rows // GRID_ROWS)
    return -(-rows // layers), layers


def has_regular_words(spec: Spec) -> bool:
    """Whether the governed columns are whole bitmask words, side by side, that an int32 counts."""
    return (
        (spec.columns | spec.vocab_offset) % 32 == 0
        and spec.bitmask.column_stride == 4
        and max(spec.vocab_offset + spec.columns, spec.bitmask.width) < 2**30
    )


def feed_for(spec: Spec, reads_every_row: bool = False) -> Feed:
    if not spec.host_inputs:
        return direct_feed(spec)
    if spec.logits.device.kind != "cuda":
        return uploading_feed(spec)
    from maskops.backends.cuda_staging import StagedFeed

    return StagedFeed(spec, reads_every_row)


class GpuBackend(Backend):
    """A subclass supplies the masking kernel; this class supplies the way to it."""

    mask_tiles: tuple[MaskTile, ...]
    device_kinds: tuple[str, ...] = ("cuda",)
    emulator: str | None = None
    """The setting under which the compiler runs kernels on the host, if it is on."""

    @abstractmethod
    def mask_kernel(self, device: Device, itemsize: int, tile: MaskTile, form: Form) -> Kernel:
        """Cached."""

    def unsupported(self, spec: Spec) -> list[str]:
        device = spec.logits.device
        if self.emulator:
            return [] if device == HOST else [f"runs only on the host under {self.emulator}"]
        gpu = "a GPU" if "hip" in self.device_kinds else "an NVIDIA GPU"
        return [] if device.kind in self.device_kinds else [f"needs logits on {gpu}"]

    def tiles(self, operation: Operation) -> list[Tile]:
        return [tuple(tile) for tile in self.mask_tiles] if operation == "mask" else [()]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        layout, itemsize = spec.logits, spec.logits.itemsize
        is_dense = layout.column_stride == itemsize
        shape = MaskTile(*tile) if is_dense and not spec.rows_may_collide else CAREFUL_TILE
        regular = is_dense and layout.row_stride % _SECTOR_BYTES == 0 and has_regular_words(spec)
        needs_feed = spec.host_inputs or spec.indices or spec.bitmask_indices
        form = Form.ANY if not regular else Form.REGULAR if needs_feed else Form.PLAIN
        usual = self.mask_kernel(layout.device, itemsize, shape, form)
        most_blocks = -(-(spec.columns + LINE_BYTES // itemsize - 1) // (32 * shape.words))
        blocks = -(-spec.columns // (32 * shape.words)) if regular else most_blocks
        fill = spec.fill.to_bytes(itemsize, "little") * (8 // itemsize)

        def misaligned(stream: int, _: int, rows: int, arguments: bytes) -> None:
            kernel = self.mask_kernel(layout.device, itemsize, shape, Form.ANY)
            kernel(stream, most_blocks, rows, arguments)

        def run(stream: int, operands: Operands) -> None:
            kernel = misaligned if operands[0] % _SECTOR_BYTES else usual
            kernel(stream, blocks, operands[2], _pack_operands(*operands) + fill)

        if needs_feed:
            return partial(feed_for(spec), run)

        logits_address, bitmask_address = layout.library.address, spec.bitmask.library.address
        current_stream = layout.library.stream_getter(layout.device)
        pack_arrays = struct.Struct("5q").pack
        rest = packed(NO_INDEX + NO_INDEX + layout_operands(spec)) + fill

        def mask_every_row(logits: Array, bitmask: Array, selection: Selection) -> None:
            """The commonest call, with no feed in between."""
            address, rows = logits_address(logits), selection.entries
            kernel = misaligned if address % _SECTOR_BYTES else usual
            arrays = pack_arrays(address, bitmask_address(bitmask), rows, rows, rows)
            kernel(current_stream(), blocks, rows, arrays + rest)

        return mask_every_row
