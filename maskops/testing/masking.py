"""Conformance of `apply_token_bitmask_inplace`, bit for bit, with guards around every view."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pytest

from maskops import apply_token_bitmask_inplace
from maskops.arrays.library import HOST
from maskops.arrays.lookup import library_named, to_numpy
from maskops.contract.options import Options
from maskops.contract.selection import select_rows
from maskops.contract.spec import describe
from maskops.dispatch import registry
from maskops.dispatch.operations import MASK, Operation
from maskops.testing.cases import DTYPES, Call, Case, Target

KNOWN_TRAPS = {
    "1-D and all masked": Case(rows=1, width=100, masks="all", one_dimensional=True),
    "1-D and none masked": Case(rows=1, width=100, masks="none", one_dimensional=True),
    "expanded bitmask": Case(rows=2, masks="half", bitmask_arrangement="expanded"),
    "rows narrower than their stride": Case(rows=2, width=151_665, arrangement="padded"),
    "strided columns": Case(arrangement="every other column", masks="half"),
    "transposed logits": Case(arrangement="transposed", masks="half"),
    "many transposed rows": Case(rows=21, width=70, arrangement="transposed", dtype="float16"),
    "a list too long for a kernel's arguments": Case(
        rows=40,
        width=40,
        options={"bitmask_indices": [row * 7 % 39 - 1 for row in range(40)]},
        on_host=frozenset({"bitmask", "bitmask_indices"}),
    ),
    "transposed bitmask": Case(bitmask_arrangement="transposed", masks="half"),
    "padding columns": Case(rows=1, width=151_936, bitmask_shape=(1, 4740), masks="none"),
    "a few padding columns": Case(width=300, bitmask_shape=(3, 7), masks="none"),
    "vocab_size spares the padding": Case(masks="all", options={"vocab_size": 300}),
    "spare bits set": Case(width=70, masks="none", bitmask_shape=(3, 4)),
    "spare bits clear": Case(width=70, masks="all", bitmask_shape=(3, 4)),
    "a shard": Case(
        width=18_992,
        bitmask_shape=(3, 4748),
        options={"vocab_offset": 3 * 18_992},
        dtype="bfloat16",
    ),
    "a shard past the bitmask": Case(options={"vocab_offset": 2**40}),
    "a shard past vocab_size": Case(options={"vocab_offset": 400, "vocab_size": 300}),
    "no rows": Case(rows=0),
    "no columns": Case(width=0),
    "no words": Case(bitmask_shape=(3, 0)),
    "no indices": Case(options={"indices": []}),
    "repeated indices": Case(options={"indices": [2, 0, 2, 2]}),
    "a larger bitmask": Case(bitmask_shape=(8, 11), options={"indices": [1, 2]}),
    "compact masks": Case(bitmask_shape=(2, 11), options={"bitmask_indices": [1, -1, 1]}),
    "two rows listed backwards": Case(
        width=320,
        options={"indices": [2, 0], "bitmask_indices": [1, 2]},
        on_host=frozenset({"indices", "bitmask_indices"}),
    ),
    "no row has a mask": Case(options={"bitmask_indices": [-1, -1, -1]}),
}

BAD_MASK_INDICES = [
    ((2, 11), {"bitmask_indices": [2, -1, -2]}),
    ((2, 11), {"indices": [2, 0, 3, -1]}),
    ((0, 11), {"bitmask_indices": [0, -1, 5]}),
]


def tile_cases(target: Target, operation: Operation) -> Iterator[tuple[Any, Call, tuple[Any, ...]]]:
    """Each of the backend's tiles prepared, since the table reaches some only on large batches."""
    backend = registry.named(target.backend)[0].backend()
    sampling = frozenset([] if operation.writes else ["argmax"])
    for number, tile in enumerate(backend.tiles(operation.name)):
        dtypes = [list(DTYPES)[number % 4]] if target.emulated else ["float32", "bfloat16"]
        forms = [(40_960, 0, None), (40_001, 37, None), (40_960, 64, HOST)]
        for dtype, (width, offset, indices) in product(dtypes, forms):
            rows, width = (1, width // 10) if target.emulated else (4, width)
            case = Case(rows, width, dtype, "runs" if offset else "lopsided", seed=number)
            call = Call(
                replace(case, misalignment=offset, options={"vocab_offset": offset}), target
            )
            listed = list(range(rows)) if indices else None
            options = Options(indices=listed, vocab_offset=offset)
            spec = describe(call.logits, call.bitmask, options, sampling)
            selection = select_rows(listed, None, rows, rows)
            yield (
                operation.prepare(backend, spec, tile),
                call,
                (call.logits, call.bitmask, selection),
            )


class MaskingTests(Target):
    def check_masking(self, case: Case) -> None:
        self.skip_if_emulated(case.width > 20_000)
        call = Call(case, self)
        apply_token_bitmask_inplace(call.logits, call.bitmask, **call.options)
        call.assert_masked()

    def test_random_calls_match_the_reference(self) -> None:
        self.for_random_cases(self.check_masking)

    @pytest.mark.parametrize("name", KNOWN_TRAPS)
    def test_known_trap(self, name: str) -> None:
        self.check_masking(KNOWN_TRAPS[name])

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_every_alignment_of_a_ragged_row(self, dtype: str) -> None:
        for shift in range(0, 9, 4 if self.emulated else 1):
            for width in (3, 77):
                masks = "all" if shift % 2 else "half"
                self.check_masking(Case(2, width, dtype, masks, misalignment=shift, guard=0))

    def test_every_tile(self) -> None:
        for mask, call, arguments in tile_cases(self, MASK):
            mask(*arguments)
            call.assert_masked()

    @pytest.mark.parametrize("form", [list, tuple, np.array, lambda rows: range(0, 3, 2)])
    def test_index_types_mean_the_same(self, form: Any) -> None:
        call = Call(Case(options={"indices": [0, 2]}), self)
        call.options["indices"] = form([0, 2])
        apply_token_bitmask_inplace(call.logits, call.bitmask, **call.options)
        call.assert_masked()

    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"indices": [True, False]}, TypeError),
            ({"indices": [0, 5]}, IndexError),
            ({"indices": [0, -1]}, IndexError),
            ({"bitmask_indices": [0, 1, 3]}, IndexError),
            ({"indices": [0, 1, 0], "bitmask_indices": [0, 1, 2]}, ValueError),
            ({"vocab_size": 353}, ValueError),
        ],
    )
    def test_bad_input_writes_nothing(
        self, options: dict[str, Any], error: type[Exception]
    ) -> None:
        call = Call(Case(masks="all"), self)
        with pytest.raises(error):
            apply_token_bitmask_inplace(call.logits, call.bitmask, **call.options, **options)
        call.assert_as_on_host()

    def test_colliding_device_indices_apply_both_masks(self) -> None:
        if self.place == HOST:
            pytest.skip("host indices that collide are refused")
        options = {"indices": [1, 0, 1, 1, 1], "bitmask_indices": [0, 1, 2, -1, 1]}
        self.check_masking(Case(width=50_000, masks="half", options=options))

    def test_a_device_index_with_no_bitmask_row_allows_nothing(self) -> None:
        if self.place == HOST:
            pytest.skip("such host indices are refused")
        for shape, options in BAD_MASK_INDICES:
            self.check_masking(Case(masks="none", bitmask_shape=shape, options=options))

    def test_more_than_65535_rows(self) -> None:
        self.skip_if_emulated()
        rows = 70_001
        words = np.random.default_rng(0).integers(-(2**31), 2**31, (rows, 2), np.int32)
        logits = self.array(np.zeros((rows, 40), np.float32))
        apply_token_bitmask_inplace(logits, self.array(words), backend=self.backend)
        allowed = words[:, np.arange(40) // 32] >> np.arange(40) % 32 & 1
        np.testing.assert_array_equal(to_numpy(logits), np.where(allowed, 0, -math.inf))

    def test_offsets_past_2_to_the_31_elements(self) -> None:
        library, rows, width = library_named(self.library), 15_408, 151_936
        columns = 100 if self.emulated else width
        # Pages that nothing touches cost the host nothing.
        logits = library.empty((rows, width), "float16", self.place)[:, :columns]
        words = np.full((1, width // 32), 0x5555_5555, np.int32)
        picked = [0, rows // 2, rows - 1]
        for row in (*picked, rows - 2):
            logits[row] = 1
        options: dict[str, Any] = {"indices": picked, "bitmask_indices": [0, 0, 0]}
        if self.place != HOST:
            words, options = words.repeat(rows, axis=0), {}
            words[rows - 2] = -1
        apply_token_bitmask_inplace(logits, self.array(words), backend=self.backend, **options)
        for row in picked:
            np.testing.assert_array_equal(to_numpy(logits[row]), [1, -math.inf] * (columns // 2))
        np.testing.assert_array_equal(to_numpy(logits[rows - 2]), 1)
