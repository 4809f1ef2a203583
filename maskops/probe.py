"""Tries a backend on a scratch array before it gets the user's logits."""

from __future__ import annotations

import numpy as np

from maskops.backend import Backend, BackendError, Draw, Operation, Tile
from maskops.layout import Layout
from maskops.rows import every_row
from maskops.spec import describe

_WIDTH = 61  # Whole packs and a ragged end.
_WORDS = np.array([[0x00FF_A50F, 0x0000_FF31], [0x7F00_0000, 0x1234_5678]], np.int32)


def probe(backend: Backend, operation: Operation, tile: Tile, like: Layout) -> None:
    """Raises unless the backend is right on an array of this library, device and dtype."""
    library, device = like.library, like.device
    values = np.arange(2 * _WIDTH, dtype=np.float32).reshape(2, _WIDTH)
    allowed = np.unpackbits(_WORDS.view(np.uint8), axis=1, count=_WIDTH, bitorder="little")
    expected = np.where(allowed, values, -np.inf)
    with library.side_stream(device):
        logits = library.cast(library.adopt(values, device), like.dtype)
        bitmask = library.adopt(_WORDS, device)
        spec, selection = describe(logits, bitmask), every_row(2, 2)
        if operation == "mask":
            backend.prepare_mask(spec, tile)(logits, bitmask, selection)
            result = library.cast(logits, "float32")
        else:
            result = backend.prepare_choose(spec, tile)(logits, bitmask, selection, Draw())
            expected = expected.argmax(axis=1)
        if not np.array_equal(library.to_numpy(result), expected):
            raise BackendError("it gave a wrong answer on a scratch array")
