"""Index lists that fit into a kernel's arguments."""

import random

from maskops.backends.row_grid import row_grid
from maskops.rows import select_rows

ROW_STRIDE, MASK_STRIDE = 4000, 128


def pairs_that_a_kernel_visits(grid):
    operands = grid.operands(0, 0, (ROW_STRIDE, 4, 1000, MASK_STRIDE, 4, 32, 0))
    logits, bitmask, entries = operands[:3]
    skipped, row_stride, mask_stride = operands[6], operands[11], operands[14]
    assert 0 <= skipped < 2**63
    return {
        ((logits + k * row_stride) / ROW_STRIDE, (bitmask + k * mask_stride) / MASK_STRIDE)
        for k in range(entries)
        if not skipped >> k & 1
    }


def test_a_grid_names_exactly_the_listed_pairs():
    rng, grids = random.Random(0), 0
    for _ in range(2000):
        span, step = rng.randint(1, 70), rng.choice([1, 1, 2, 7])
        places = rng.choices(range(span), k=rng.choice([1, 2, 3, span]))
        rows = [11 + step * place for place in places]
        mask_rows = rng.choice([None, places, [place * 3 % 5 - 1 for place in places]])
        selection = select_rows(rows, mask_rows, 600, 600)
        if grid := row_grid(selection):
            grids += 1
            assert pairs_that_a_kernel_visits(grid) == set(zip(*selection.pairs(), strict=True))
        else:
            assert span > 64 or mask_rows not in (None, places)
    assert 1000 < grids < 2000
