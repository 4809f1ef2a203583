"""The masking launch that the three GPU backends share, and the shape of their kernels' tiles."""

from __future__ import annotations

from abc import abstractmethod
from enum import IntEnum
from typing import NamedTuple

from maskops.arrays.library import HOST, Array, Device
from maskops.backends.arguments import NO_INDICES, pack_arrays, pack_geometry, pack_indices
from maskops.backends.staging import staged
from maskops.contract.backend import Backend, Masker, OperationName, Tile, reusing_addresses
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec
from maskops.runtime.cuda_driver import Kernel

LINE_BYTES = 128
"""Kernels count a row from the cache line that holds its first logit, so that every 16-byte pack
is aligned whatever the row's address. The logits outside whole packs are stored one by one."""

_SECTOR_BYTES = 32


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


STORE_ONLY_TILE = MaskTile(4, 16, 1, 0)


class Variant(IntEnum):
    """How much a kernel may assume. On an open mask, its first few instructions set its speed."""

    GENERAL = 0
    ALIGNED = 1
    """Dense rows that start on a 32-byte sector, and whole words side by side."""
    UNINDEXED = 2
    """Aligned, with no indices and with the bitmask in the GPU's memory."""


def has_aligned_words(spec: Spec) -> bool:
    """Whether column 0 starts a bitmask word, and the words lie side by side."""
    return spec.vocab_offset % 32 == 0 and spec.bitmask.column_stride == 4


def _variant(spec: Spec) -> Variant:
    layout = spec.logits
    is_aligned = (
        layout.column_stride == layout.itemsize
        and layout.row_stride % _SECTOR_BYTES == 0
        and has_aligned_words(spec)
        and spec.columns % 32 == 0
        and max(spec.vocab_offset + spec.columns, spec.bitmask.width) < 2**30  # int32 counts them.
    )
    if not is_aligned:
        return Variant.GENERAL
    return Variant.ALIGNED if spec.has_indices or spec.host_inputs else Variant.UNINDEXED


class GpuBackend(Backend):
    """A subclass compiles the masking kernel; this class picks its variant and launches it."""

    mask_tiles: tuple[MaskTile, ...]
    device_kinds: tuple[str, ...] = ("cuda",)
    emulator: str | None = None
    """The setting under which the compiler runs kernels on the host, if it is on."""

    @abstractmethod
    def mask_kernel(
        self, device: Device, itemsize: int, tile: MaskTile, variant: Variant
    ) -> Kernel:
        """A kernel that takes `MaskArguments`. Cached."""

    def unsupported(self, spec: Spec) -> list[str]:
        device = spec.logits.device
        if self.emulator:
            return [] if device == HOST else [f"runs only on the host under {self.emulator}"]
        gpu = "a GPU" if "hip" in self.device_kinds else "an NVIDIA GPU"
        return [] if device.kind in self.device_kinds else [f"needs logits on {gpu}"]

    def tiles(self, operation: OperationName) -> list[Tile]:
        return [tuple(tile) for tile in self.mask_tiles] if operation == "mask" else [()]

    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        may_blend = spec.logits.column_stride == spec.logits.itemsize and not spec.rows_may_collide
        shape = MaskTile(*tile) if may_blend else STORE_ONLY_TILE
        return staged(spec, lambda within_reach: self._masker(within_reach, shape))

    def _masker(self, spec: Spec, tile: MaskTile) -> Masker:
        layout, itemsize, variant = spec.logits, spec.logits.itemsize, _variant(spec)
        usual = self.mask_kernel(layout.device, itemsize, tile, variant)
        general_blocks = -(-(spec.columns + LINE_BYTES // itemsize - 1) // (32 * tile.words))
        blocks = -(-spec.columns // (32 * tile.words)) if variant else general_blocks
        logits_address, bitmask_address = layout.library.address, spec.bitmask.library.address
        current_stream, geometry = layout.library.stream_getter(layout.device), pack_geometry(spec)
        unindexed = None if spec.has_indices else NO_INDICES + geometry

        @reusing_addresses
        def mask(
            logits: Array, bitmask: Array, selection: Selection, address: int = 0, words: int = 0
        ) -> None:
            if not address:
                address, words = logits_address(logits), bitmask_address(bitmask)
            entries = selection[0]
            arguments = pack_arrays(address, words, entries, selection[1], selection[2])
            arguments += unindexed or pack_indices(selection) + geometry
            if address % _SECTOR_BYTES:
                general = self.mask_kernel(layout.device, itemsize, tile, Variant.GENERAL)
                general(current_stream(), general_blocks, entries, arguments)
            else:
                usual(current_stream(), blocks, entries, arguments)

        return mask
