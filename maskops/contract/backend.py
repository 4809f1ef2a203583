"""The interface that every kernel implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, TypeAlias

from maskops.arrays.library import Array
from maskops.contract.sampling import Sampled, Sampling
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec

OperationName: TypeAlias = Literal["mask", "choose"]

Tile: TypeAlias = tuple[int, ...]
"""A backend's own tuning parameters. They change its speed, never its result."""

Masker: TypeAlias = Callable[[Array, Array, Selection], None]
"""Takes the logits, the bitmask and at least one selected row."""

Sampler: TypeAlias = Callable[[Array, Array | None, Selection, Sampling], Array | Sampled]
"""Gives an int64 id for each row of non-empty logits, or a `Sampled` if asked for `logprobs`.
Where the selection has no entries, every row is free and the bitmask may be None."""


def reusing_addresses(mask: Callable[..., None]) -> Masker:
    """Marks a masker that also takes the logits' and the bitmask's addresses, if the caller has
    them at hand. That saves asking twice."""
    mask.reuses_addresses = True  # type: ignore[attr-defined]
    return mask


class BackendError(RuntimeError):
    """A backend is not installed, is broken, or cannot run this call."""


class Backend(ABC):
    """Subclass this, and pass an instance to `register_backend` or name it in an entry point."""

    fuses: frozenset[str] = frozenset()
    """The `SAMPLING_FEATURES` that `prepare_choose` implements. A call that needs any other takes
    the plain sampler, after this backend's `prepare_mask`."""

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

    def prepare_choose(self, spec: Spec, tile: Tile) -> Sampler:
        """As `prepare_mask`, for a call whose `spec.sampling` lies within `fuses`."""
        raise NotImplementedError(f"{type(self).__name__} sets fuses but has no prepare_choose")

    def tiles(self, operation: OperationName) -> list[Tile]:
        """The tiles that `maskops tune` tries. The first serves where the table names none."""
        return [()]
