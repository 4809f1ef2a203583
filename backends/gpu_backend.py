"""What the three GPU backends share: the shape of a launch, and of the masking kernel's tiles."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from maskops.backend import Backend, Masker, Operation, Tile
from maskops.backends.operands import Feed, Operands, direct_feed
from maskops.backends.uploads import uploading_feed
from maskops.layout import HOST, Device
from maskops.spec import Spec

LINE_BYTES = 128
"""Kernels count a row from the cache line that holds its first logit, so that every 16-byte pack
is aligned whatever the row's address. The logits outside whole packs are stored one by one."""

MASK_PARAMETERS = 19
"""The `Operands`, then 64 bits of repeated -inf."""

_GRID_ROWS = 65_535

Kernel: TypeAlias = Callable[[int, int, int, tuple[int, ...]], None]
"""Takes a stream, the blocks in a row, the rows, and the kernel's arguments."""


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
MASK_TILES = (
    MaskTile(4, 32, 2, 1),
    CAREFUL_TILE,
    MaskTile(4, 32, 1, 0),
    MaskTile(4, 32, 4, 0),
    MaskTile(4, 16, 1, 1),
    MaskTile(4, 32, 1, 1),
    MaskTile(8, 32, 1, 1),
    MaskTile(8, 32, 2, 1),
    MaskTile(2, 32, 4, 1),
    MaskTile(4, 32, 4, 1),
    MaskTile(4, 16, 4, 1),
    MaskTile(4, 16, 8, 1),
    MaskTile(2, 32, 8, 1),
    MaskTile(2, 16, 16, 1),
)


def fold_rows(rows: int) -> tuple[int, int]:
    """The grid's y and z; a kernel's entry is `z * gridDim.y + y`."""
    if rows <= _GRID_ROWS:
        return rows, 1
    layers = -(-rows // _GRID_ROWS)
    return -(-rows // layers), layers


def blocks_per_row(columns: int, itemsize: int, words_per_block: int) -> int:
    return -(-(columns + LINE_BYTES // itemsize - 1) // (32 * words_per_block))


def feed_for(spec: Spec, *, in_pieces: bool) -> Feed:
    if not spec.host_inputs:
        return direct_feed(spec)
    if spec.logits.device.kind != "cuda":
        return uploading_feed(spec)
    from maskops.backends.cuda_staging import StagedFeed

    return StagedFeed(spec, in_pieces=in_pieces)


class GpuBackend(Backend):
    """A subclass supplies the masking kernel; this class supplies the way to it."""

    mask_tiles: tuple[MaskTile, ...] = MASK_TILES
    device_kinds: tuple[str, ...] = ("cuda",)
    emulator: str | None = None
    """The setting under which the compiler runs kernels on the host, if it is on."""

    @abstractmethod
    def mask_kernel(self, device: Device, itemsize: int, tile: MaskTile) -> Kernel: ...

    def unsupported(self, spec: Spec) -> list[str]:
        device = spec.logits.device
        if self.emulator:
            return [] if device == HOST else [f"runs only on the host under {self.emulator}"]
        gpu = "a GPU" if "hip" in self.device_kinds else "an NVIDIA GPU"
        return [] if device.kind in self.device_kinds else [f"needs logits on {gpu}"]

    def tiles(self, operation: Operation) -> list[Tile]:
        return [tuple(tile) for tile in self.mask_tiles] if operation == "mask" else [()]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        itemsize = spec.logits.itemsize
        needs_care = spec.logits.column_stride != itemsize or spec.rows_may_collide
        shape = CAREFUL_TILE if needs_care else MaskTile(*tile)
        kernel = self.mask_kernel(spec.logits.device, itemsize, shape)
        blocks = blocks_per_row(spec.columns, itemsize, shape.words)
        repeated = spec.fill.to_bytes(itemsize, "little") * (8 // itemsize)
        fill = (int.from_bytes(repeated, "little", signed=True),)

        def run(stream: int, operands: Operands) -> None:
            kernel(stream, blocks, operands[2], operands + fill)

        return partial(feed_for(spec, in_pieces=True), run)
