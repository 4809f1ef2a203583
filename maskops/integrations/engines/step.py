"""One decode step of an engine, which masks at one call site and draws at a later one."""

from __future__ import annotations

from typing import Any

from maskops.arrays.library import Array
from maskops.ops.masking import apply_token_bitmask_inplace
from maskops.ops.sampling import masked_sample


class Step:
    """Holds a mask back between the two, so that the draw can read it and write nothing."""

    def __init__(self) -> None:
        self._held: dict[str, Any] | None = None

    def hold(self, logits: Array, bitmask: Array, **options: Any) -> None:
        if self._held:
            self._held = None
            raise RuntimeError("the last step's mask was never applied: another sampler drew")
        self._held = {"logits": logits, "bitmask": bitmask, **options}

    def apply_mask(self) -> None:
        """For when anything but the draw is about to read the logits."""
        held, self._held = self._held, None
        if held:
            apply_token_bitmask_inplace(**held)

    def draw(self, logits: Array, **settings: Any) -> Array:
        held, self._held = self._held, None
        if held and held["logits"] is not logits:
            raise RuntimeError("the engine samples other logits than those that it masked")
        ids = masked_sample(**(held or {"logits": logits}), **settings)
        # For a row of -inf or of NaN the engines' own samplers give token 0. A grammar that
        # forbids it then fails that request alone.
        return ids.clamp_min_(0)
