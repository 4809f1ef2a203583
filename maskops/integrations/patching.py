"""For code that calls a grammar library's masking function and cannot be edited."""

from __future__ import annotations

import importlib
from typing import Any

from maskops.arrays.library import Array
from maskops.arrays.lookup import is_installed
from maskops.contract.selection import xgrammar_patches
from maskops.dispatch.caches import forget_plans
from maskops.ops.masking import apply_token_bitmask_inplace

_FUNCTION = "apply_token_bitmask_inplace"


class Patch:
    """Call `undo()`, or leave the `with` block, to give the library its own function back."""

    def __init__(self, replacement: Any, *module_names: str) -> None:
        modules = [importlib.import_module(name) for name in module_names]
        self._replacement = replacement
        self._originals = {module: getattr(module, _FUNCTION) for module in modules}
        for module in modules:
            setattr(module, _FUNCTION, replacement)

    def undo(self) -> None:
        while self._originals:
            module, original = self._originals.popitem()
            if original is not self._replacement:  # Else an earlier patch holds it.
                setattr(module, _FUNCTION, original)
        if self in xgrammar_patches:
            xgrammar_patches.remove(self)
            forget_plans()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _apply_mask(logits: Array, mask: Array) -> None:
    """With the parameter names of llguidance and outlines-core."""
    apply_token_bitmask_inplace(logits, mask)


def patch_xgrammar() -> Patch:
    """Puts our call in the place of `xgrammar.apply_token_bitmask_inplace`.

    With any of the patches, a module that has already imported the function by name keeps the
    library's own, so patch before importing it.
    """
    patch = Patch(apply_token_bitmask_inplace, "xgrammar", "xgrammar.matcher")
    xgrammar_patches.add(patch)
    return patch


def patch_llguidance() -> Patch:
    """The same for `llguidance.numpy` and `llguidance.torch`."""
    return Patch(_apply_mask, "llguidance.numpy", *["llguidance.torch"] * is_installed("torch"))


def patch_outlines() -> Patch:
    """The same for outlines-core's torch and NumPy kernels, which the `outlines` library calls."""
    importlib.import_module("outlines_core")
    needs = {"torch": "torch", "numpy": "numba"}
    kernels = [f"outlines_core.kernels.{name}" for name in needs if is_installed(needs[name])]
    return Patch(_apply_mask, *kernels)
