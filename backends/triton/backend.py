"""The `triton` backend."""

from __future__ import annotations

import triton
import triton.language as tl

from maskops.arrays.library import Device
from maskops.backends.arguments import MaskArguments
from maskops.backends.gpu.backend import STORE_ONLY_TILE, GpuBackend, MaskTile, Variant
from maskops.backends.triton import launch
from maskops.backends.triton.mask import mask_logits
from maskops.backends.triton.sampler.launch import prepare_sampler
from maskops.contract.backend import OperationName, Sampler, Tile
from maskops.contract.sampling import SAMPLING_FEATURES
from maskops.contract.spec import Spec
from maskops.runtime.cuda_driver import Kernel

_CHOOSE_TILES: list[Tile] = [(4,), (1,), (2,), (8,)]
"""The steps, of 1,024 tokens, that one warp summarises."""

# A kernel's key in Triton's cache depends on which of its helpers were hashed before it. A fixed
# order spares a process that samples first from compiling what another already has.
hash(mask_logits)


class TritonBackend(GpuBackend):
    fuses = SAMPLING_FEATURES
    device_kinds = ("cuda", "hip")
    emulator = "TRITON_INTERPRET" if triton.knobs.runtime.interpret else None
    mask_tiles = (
        MaskTile(4, 32, 2, 1),
        STORE_ONLY_TILE,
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

    def tiles(self, operation: OperationName) -> list[Tile]:
        return _CHOOSE_TILES if operation == "choose" else super().tiles(operation)

    def mask_kernel(
        self, device: Device, itemsize: int, tile: MaskTile, variant: Variant
    ) -> Kernel:
        return launch.load(
            device,
            mask_logits,
            MaskArguments,
            tile.warps,
            None,
            BITS=getattr(tl, f"int{8 * itemsize}"),
            STEP_WORDS=tile.warps * tile.step_words,
            STEPS=tile.steps,
            BLENDS=tile.blends,
            ALIGNED=variant >= Variant.ALIGNED,
            UNINDEXED=variant == Variant.UNINDEXED,
        )

    def prepare_choose(self, spec: Spec, tile: Tile) -> Sampler:
        return prepare_sampler(spec, *tile)


BACKEND = TritonBackend()
