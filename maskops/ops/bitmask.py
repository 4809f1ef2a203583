"""Making, reading and rearranging bitmasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from maskops.arrays.library import HOST, Array, Device, Layout, Library, as_rows
from maskops.arrays.lookup import adopted, is_installed, library_named
from maskops.backends.words import signed_words
from maskops.contract.options import whole_number
from maskops.contract.selection import index_layout, read_index
from maskops.contract.spec import (
    bitmask_layout,
    check_reachable,
    checked_vocab_size,
    rows_layout,
    word_count,
)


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
    """The int32 bitmask of a 1-D or 2-D bool or uint8 array, in its library and on its device.

    Any value but 0 allows its token.
    """
    return _on_rows(_packed, allowed, rows_layout("allowed", allowed, ("bool", "uint8")))


def unpack_token_bitmask(bitmask: Array, vocab_size: int) -> Array:
    """The first `vocab_size` bits of each row as bools, in the bitmask's library and device."""
    layout = bitmask_layout(bitmask)
    tokens = checked_vocab_size(vocab_size, layout)

    def unpack(library: Library, device: Device, words: Array) -> Array:
        octets = _octets(library, words)
        if library.name == "numpy":
            return np.unpackbits(octets, axis=1, count=tokens, bitorder="little").view(bool)
        allowed = (octets[:, :, None] & _bit_values(library, device)) != 0
        return allowed.reshape(len(words), 32 * layout.width)[:, :tokens]

    return _on_rows(unpack, bitmask, layout)


def gather_token_bitmask(bitmask: Array, token_ids: Sequence[int] | Array) -> Array:
    """The bitmask whose bit j is that of token `token_ids[j]`, for a draft model's vocabulary.

    An id outside the bitmask is forbidden. The result is in the bitmask's library and device.
    """
    layout = bitmask_layout(bitmask)
    if isinstance(token_ids, (list, tuple, range)):
        listed: Any = read_index("token_ids", token_ids)
        token_ids = np.array([token if 0 <= token < 2**62 else -1 for token in listed], np.int64)
    ids_layout = index_layout("token_ids", token_ids)
    check_reachable("token_ids", ids_layout.device, layout.device)

    def gather(library: Library, device: Device, words: Array) -> Array:
        ids: Array = token_ids
        if ids_layout.device == HOST and not library.is_mutable:  # Their integers have 32 bits.
            ids = np.clip(ids_layout.library.to_numpy(ids), -1, 2**31 - 1).astype(np.int32)
        ids = adopted(ids, library, device)
        if not layout.width:
            return library.full((len(words), word_count(ids_layout.width)), 0, "int32", device)
        ids = library.cast(ids, "int32") if ids.itemsize < 4 else ids
        exists = (ids >= 0) & (ids < 32 * layout.width)
        bits = _bit_values(library, device)[ids & 7] * exists
        octets, places = _octets(library, words), (ids >> 3) * exists
        picked = octets.take(places, axis=1) if library.name == "numpy" else octets[:, places]
        return _packed(library, device, picked & bits)

    return _on_rows(gather, bitmask, layout)


def count_allowed_tokens(bitmask: Array, vocab_size: int) -> Array:
    """How many of each row's first `vocab_size` tokens are allowed, on the bitmask's device."""
    layout = bitmask_layout(bitmask)
    whole, rest = divmod(checked_vocab_size(vocab_size, layout), 32)

    def count(library: Library, device: Device, words: Array) -> Array:
        words = signed_words(library, words)
        counts = _set_bits(library, words[:, :whole])
        if rest:
            counts = counts + _set_bits(library, words[:, whole : whole + 1] & (2**rest - 1))
        return library.cast(counts, library.id_dtype)

    return _on_rows(count, bitmask, layout)


def _on_rows(
    compute: Callable[[Library, Device, Array], Array], array: Array, layout: Layout
) -> Array:
    """Runs `compute` on an array as rows; on the host, in NumPy, whose bit routines are quicker."""
    library, device = layout.library, layout.device
    if device == HOST and not library.is_traced(array):
        result = compute(library_named("numpy"), HOST, as_rows(library.to_numpy(array)))
        result = adopted(result, library, HOST)
    else:
        with library.using(device):
            result = compute(library, device, as_rows(array))
    return result if array.ndim == 2 else result.reshape(tuple(result.shape[1:]))


def _octets(library: Library, words: Array) -> Array:
    flat = library.contiguous(words).reshape(-1)
    return flat.view(library.module.uint8).reshape(len(words), 4 * words.shape[1])


def _packed(library: Library, device: Device, allowed: Array) -> Array:
    xp, (rows, tokens) = library.module, allowed.shape
    words = word_count(tokens)
    if library.name == "numpy":
        octets = np.zeros((rows, 4 * words), np.uint8)
        octets[:, : -(-tokens // 8)] = np.packbits(allowed, axis=1, bitorder="little")
    else:
        bits = library.cast(allowed != 0, "uint8")
        if tokens % 32:
            padding = library.full((rows, -tokens % 32), 0, "uint8", device)
            bits = xp.concatenate([bits, padding], axis=1)
        octets = (bits.reshape(rows * 4 * words, 8) * _bit_values(library, device)).sum(axis=1)
        octets = library.cast(octets, "uint8")
    if not octets.shape[0]:  # Not every library can view an empty array as a wider type.
        return library.full((rows, words), 0, "int32", device)
    return octets.reshape(-1).view(xp.int32).reshape(rows, words)


def _bit_values(library: Library, device: Device) -> Array:
    """1, 2, 4 ... 128, made on the device so that a CUDA graph can hold the call."""
    return library.cast(2 ** library.arange(8, device), "uint8")


def _set_bits(library: Library, words: Array) -> Array:
    """Each row's count of ones, from int32 words."""
    xp = library.module
    if hasattr(xp, "bitwise_count"):
        return xp.bitwise_count(words.view(xp.uint32)).sum(axis=1, dtype=xp.int32)
    words = words - ((words >> 1) & 0x5555_5555)
    words = (words & 0x3333_3333) + ((words >> 2) & 0x3333_3333)
    return (((words + (words >> 4)) & 0x0F0F_0F0F) * 0x0101_0101 >> 24).sum(axis=1)
