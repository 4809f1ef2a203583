"""For code that calls xgrammar and cannot change its import."""

from __future__ import annotations

from maskops.masking import apply_token_bitmask_inplace


class Patch:
    """Call `undo()`, or leave the `with` block, to give xgrammar its own function back."""

    def __init__(self) -> None:
        import xgrammar

        self._originals = {
            module: module.apply_token_bitmask_inplace for module in (xgrammar, xgrammar.matcher)
        }
        for module in self._originals:
            module.apply_token_bitmask_inplace = apply_token_bitmask_inplace

    def undo(self) -> None:
        while self._originals:
            module, original = self._originals.popitem()
            if original is not apply_token_bitmask_inplace:  # Else an earlier patch holds it.
                module.apply_token_bitmask_inplace = original

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_xgrammar() -> Patch:
    """Puts our call in the place of `xgrammar.apply_token_bitmask_inplace`.

    A module that has already run `from xgrammar import apply_token_bitmask_inplace` keeps
    xgrammar's, so patch before importing it.
    """
    return Patch()
