"""Making and reading bitmasks."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from maskops.arrays import is_installed
from maskops.layout import Array, Layout
from maskops.spec import bitmask_layout, check_vocab_size, rows_layout, whole_number


def word_count(tokens: int) -> int:
    return (tokens + 31) // 32


def allocate_token_bitmask(
    batch_size: int,
    vocab_size: int,
    *,
    library: Literal["torch", "numpy"] | None = None,
    pin_memory: bool = False,
    device: Any = None,
) -> Array:
    """An int32 bitmask of shape `[batch_size, ceil(vocab_size / 32)]` that allows every token.

    Args:
        library: By default torch, or NumPy where torch is not installed.
        pin_memory: Page-locks the memory through torch, if there is a GPU to read it.
        device: A torch device; by default the host.
    """
    rows = whole_number("batch_size", batch_size, 0)
    shape = rows, word_count(whole_number("vocab_size", vocab_size, 1))
    if library is None:
        library = "torch" if is_installed("torch") else "numpy"
    if library not in ("torch", "numpy"):
        raise ValueError(f"library is {library!r}; expected 'torch' or 'numpy'")
    device = "cpu" if device is None else device
    if str(device) != "cpu" and (library == "numpy" or pin_memory):
        raise ValueError(f"device is {device!r}; a NumPy or pinned bitmask lives on the host")
    if library == "numpy" and not pin_memory:
        return np.full(shape, -1, np.int32)

    import torch

    pinned = pin_memory and torch.cuda.is_available()
    bitmask = torch.full(shape, -1, dtype=torch.int32, device=device, pin_memory=pinned)
    return bitmask if library == "torch" else bitmask.numpy()


def pack_token_bitmask(allowed: Array) -> Array:
    """The int32 bitmask of a 1-D or 2-D bool array, in its library and on its device."""
    layout = rows_layout("allowed", allowed, ("bool",))
    library, xp = layout.library, layout.library.module
    rows, words = tuple(allowed.shape[:-1]), word_count(layout.width)
    with library.using(layout.device):
        bits = library.empty((*rows, 32 * words), "uint8", layout.device)
        bits[..., : layout.width] = allowed
        bits[..., layout.width :] = 0
        if xp is np:
            octets = np.packbits(bits, bitorder="little")
        else:
            octets = (bits.reshape(-1, 8) * _bit_values(layout)).sum(axis=1, dtype=xp.uint8)
        return octets.view(xp.int32).reshape(*rows, words)


def unpack_token_bitmask(bitmask: Array, vocab_size: int) -> Array:
    """The first `vocab_size` bits of each row as bools, in the bitmask's library and device."""
    layout = bitmask_layout(bitmask)
    check_vocab_size(whole_number("vocab_size", vocab_size, 1), layout)
    library, xp = layout.library, layout.library.module
    with library.using(layout.device):
        words = library.empty(tuple(bitmask.shape), "int32", layout.device)
        words[...] = bitmask.view(xp.int32)
        allowed = (words.view(xp.uint8)[..., None] & _bit_values(layout)) != 0
        return allowed.reshape(*bitmask.shape[:-1], 32 * layout.width)[..., :vocab_size]


def _bit_values(beside: Layout) -> Array:
    """1, 2, 4 ... 128, made on the device so that a CUDA graph can hold the call."""
    xp = beside.library.module
    ones = beside.library.empty((8,), "uint8", beside.device)
    ones[...] = 1
    return ones << (xp.cumsum(ones, axis=0, dtype=xp.uint8) - ones)
