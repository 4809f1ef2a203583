"""Staging a host bitmask, with ordinary memory in place of a pinned slot."""

import numpy as np
import pytest
import torch
from support import random_bitmask

from maskops.arrays import library_of
from maskops.backends.host_copy import HostCopier
from maskops.backends.pinned_pool import Slot
from maskops.rows import select_rows
from maskops.spec import describe

UNTOUCHED = 7
LAYOUTS = {
    "tensor": lambda words: words,
    "padded": lambda words: torch.cat([words, words], dim=1)[:, :10],
    "broadcast": lambda words: words[:1].expand(6, -1),
    "reversed": lambda words: words.numpy().view("u4")[::-1],
    "transposed": lambda words: words.T.contiguous().T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("by_torch", [False, True])
@pytest.mark.parametrize("rows", [range(6), [5, 0, 2], []])
@pytest.mark.parametrize(("offset", "width", "used"), [(0, 320, (0, 10)), (70, 60, (2, 5))])
def test_only_the_used_words_are_copied(layout, by_torch, rows, offset, width, used):
    bitmask = LAYOUTS[layout](random_bitmask(6, 320))
    copier = HostCopier(describe(torch.zeros(6, width), bitmask, vocab_offset=offset))
    staged, slot = np.full((8, 10), UNTOUCHED, np.int32), Slot.__new__(Slot)
    slot.size, slot.pinned, slot.pinned_on_gpu = staged.nbytes, staged.ctypes.data, 0
    places = range(len(rows))
    if by_torch and rows:  # An empty list never suits torch.
        copier.copy_with_torch(bitmask, rows, slot)
    else:
        places = [3, 7, 0] if len(rows) == 3 else places
        copier.copy(bitmask, library_of(bitmask).address(bitmask), rows, places, slot, None)
    expected, columns = np.full_like(staged, UNTOUCHED), slice(*used)
    expected[places, columns] = np.asarray(bitmask)[rows, columns]
    assert np.array_equal(staged, expected)


@pytest.mark.parametrize("words", [0, 1])
def test_long_lists_go_to_torch_unless_there_is_nothing_to_copy(words):
    copier = HostCopier(describe(torch.zeros(99, 32), torch.zeros(99, words, dtype=torch.int32)))
    assert copier.suits_torch(select_rows(list(range(99)), None, 99, 99)) == bool(words)
