"""Tries a backend on a scratch array before it gets the user's logits."""

from __future__ import annotations

import numpy as np

from maskops.arrays.lookup import adopted
from maskops.contract.backend import Backend, BackendError, Tile
from maskops.contract.selection import every_row
from maskops.contract.spec import Spec, describe
from maskops.dispatch.operations import Operation

_WIDTH = 61  # Whole packs and a ragged end.
_WORDS = np.array([[0x00FF_A50F, 0x0000_FF31], [0x7F00_0000, 0x1234_5678]], np.int32)


def probe(backend: Backend, operation: Operation, tile: Tile, like: Spec) -> None:
    """Raises unless the backend is right on an array of this library, device and dtype."""
    library, device = like.logits.library, like.logits.device
    values = np.arange(2 * _WIDTH, dtype=np.float32).reshape(2, _WIDTH)
    allowed = np.unpackbits(_WORDS.view(np.uint8), axis=1, count=_WIDTH, bitorder="little")
    masked = np.where(allowed, values, -np.inf)
    logits = library.cast(adopted(values, library, device), like.logits.dtype)
    bitmask = adopted(_WORDS, library, device)
    spec = describe(logits, bitmask, sampling=like.sampling)
    launch = operation.prepare(backend, spec, tile)
    if not operation.is_right(launch, spec, (logits, bitmask, every_row(2, 2)), masked):
        raise BackendError("it gave a wrong answer on a scratch array")
