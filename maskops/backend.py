"""The interface that every kernel implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from maskops.layout import Array
from maskops.rows import Selection
from maskops.spec import Spec

Operation: TypeAlias = Literal["mask", "choose"]
OPERATIONS: tuple[Operation, ...] = ("mask", "choose")

Tile: TypeAlias = tuple[int, ...]
"""A backend's own tuning parameters. They change its speed, never its result."""


class Draw(NamedTuple):
    """How to choose. Arrays are contiguous, in the logits' library and on their device."""

    temperature: float | Array = 0.0
    """A number, or a float32 for each row. Anything but a positive number means greedy."""
    seed: int | Array = 0
    """A signed 64-bit integer, or an array that holds one."""


Masker: TypeAlias = Callable[[Array, Array, Selection], None]
"""Takes the logits, the bitmask and at least one selected row."""

Chooser: TypeAlias = Callable[[Array, Array, Selection, Draw], Array]
"""Gives an int64 token id for each row of non-empty logits."""


class BackendError(RuntimeError):
    """A backend is not installed, is broken, or cannot run this call."""


class Backend(ABC):
    """Subclass this, and pass an instance to `register_backend` or name it in an entry point."""

    records_gradients = False
    """Whether `prepare_mask` keeps autograd's history; if not, it never sees such logits."""

    starts_slowly = False
    """Whether a first call takes several seconds; if so, `maskops tune` ranks it last."""

    @abstractmethod
    def unsupported(self, spec: Spec) -> list[str]:
        """The reasons why this backend cannot run such a call; none if it can."""

    @abstractmethod
    def prepare_mask(self, spec: Spec, tile: Tile) -> Masker:
        """Compiles whatever such a call needs. The result is cached and called from any thread."""

    def prepare_choose(self, spec: Spec, tile: Tile) -> Chooser:
        """Override this to fuse masking and choosing; the default builds on `prepare_mask`."""
        from maskops.plain_choice import plain_chooser

        return plain_chooser(spec, lambda marks: self.prepare_mask(marks, self.tiles("mask")[0]))

    def tiles(self, operation: Operation) -> list[Tile]:
        """The tiles that `maskops tune` tries. The first serves where the table names none."""
        return [()]
