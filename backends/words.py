"""Bitmask words in array operations, for any library."""

from __future__ import annotations

from maskops.arrays.library import Array, Device, Library
from maskops.contract.spec import word_count


def signed_words(library: Library, words: Array) -> Array:
    int32 = library.module.int32
    return words if words.dtype == int32 else words.view(int32)


def words_from(library: Library, device: Device, words: Array, token: int, columns: int) -> Array:
    """Rows of int32 words whose first bit is `token`'s, with zeros past the bitmask's end."""
    (first, shift), count = divmod(token, 32), word_count(columns)
    needed = count + (shift > 0)
    if first or words.shape[1] > needed:
        first = min(first, words.shape[1])
        words = words[:, first : first + needed]
    if words.shape[1] < needed:
        zeros = library.full((words.shape[0], needed - words.shape[1]), 0, "int32", device)
        words = library.module.concatenate([words, zeros], axis=1)
    if shift:
        words = (words[:, :-1] >> shift) & (2 ** (32 - shift) - 1) | words[:, 1:] << (32 - shift)
    return words
