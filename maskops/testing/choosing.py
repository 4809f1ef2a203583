"""Conformance of which tokens can be chosen at all, in every layout and index form."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from maskops import Sampling, masked_argmax, masked_sample, pack_token_bitmask
from maskops.arrays.library import HOST, Array
from maskops.arrays.lookup import layout_of, to_numpy
from maskops.dispatch.operations import CHOOSE
from maskops.testing.cases import Call, Case, Target
from maskops.testing.masking import BAD_MASK_INDICES, KNOWN_TRAPS, tile_cases
from maskops.testing.reference import candidates_in_order


def _candidates(call: Call) -> list[Array]:
    """Each row's token ids, best first."""
    with np.errstate(invalid="ignore"):
        rows = call.guarded.values.astype(np.float64)
    offset = call.options.get("vocab_offset", 0)
    is_padding = offset + np.arange(rows.shape[1]) >= call.options.get("vocab_size", math.inf)
    pairs = zip(rows, call.forbidden | is_padding, strict=True)
    return [offset + candidates_in_order(*pair) for pair in pairs]


def _firsts(candidates: list[Array], count: int) -> list[list[int]]:
    return [[*row[:count].tolist(), *[-1] * count][:count] for row in candidates]


class ChoosingTests(Target):
    def check_choosing(self, case: Case) -> None:
        self.skip_if_emulated(case.width > 20_000)
        call = Call(case, self)
        candidates = _candidates(call)
        best = masked_argmax(call.logits, call.bitmask, **call.options)
        layout = layout_of(best)
        assert (layout.library.name, layout.device) == (self.library, self.place)
        assert (layout.dtype, tuple(best.shape)) == ("int64", tuple(call.logits.shape[:-1]))
        assert to_numpy(best).reshape(-1, 1).tolist() == _firsts(candidates, 1)

        top_k, top_p = ((None, None), (3, None), (None, 0.5), (300, 0.9))[case.seed % 4]
        drawn = masked_sample(
            call.logits, call.bitmask, top_k=top_k, top_p=top_p, seed=case.seed, logprobs=2,
            **call.options,
        )  # fmt: skip
        assert tuple(drawn.top_logprobs.shape) == (*best.shape, 2)
        assert to_numpy(drawn.top_ids).reshape(-1, 2).tolist() == _firsts(candidates, 2)
        for token, row in zip(to_numpy(drawn.ids).ravel(), candidates, strict=True):
            assert token in row[:top_k] if len(row) else token == -1
        call.assert_as_on_host()

    def test_random_choices_match_the_reference(self) -> None:
        self.for_random_cases(self.check_choosing)

    @pytest.mark.parametrize("name", KNOWN_TRAPS)
    def test_choosing_in_a_known_trap(self, name: str) -> None:
        self.check_choosing(replace(KNOWN_TRAPS[name], seed=1))

    def test_choosing_with_every_tile(self) -> None:
        for choose, call, arguments in tile_cases(self, CHOOSE):
            ids = to_numpy(choose(*arguments, Sampling()))
            assert ids[:, None].tolist() == _firsts(_candidates(call), 1)

    def test_a_device_index_with_no_bitmask_row_gives_no_token(self) -> None:
        if self.place == HOST:
            pytest.skip("such host indices are refused")
        for shape, options in BAD_MASK_INDICES:
            self.check_choosing(Case(masks="none", bitmask_shape=shape, options=options, seed=4))

    def test_rows_with_no_candidate_or_a_nan_fail_alone(self) -> None:
        values = np.zeros((4, 64), np.float32)
        values[0, [9, 20]], values[1, 20], values[2, 30], values[3, 20] = (
            -math.inf,
            *[math.nan] * 2,
            99,
        )
        allowed = np.isin(np.arange(64), [9, 20])[None].repeat(4, axis=0)
        arrays = self.array(values), self.array(pack_token_bitmask(allowed))
        assert to_numpy(masked_argmax(*arrays, backend=self.backend)).tolist() == [-1, -1, 9, 20]
        drawn = masked_sample(*arrays, top_p=0.3, logprobs=1, backend=self.backend)
        assert (
            to_numpy(drawn.ids).tolist()
            == to_numpy(drawn.top_ids)[:, 0].tolist()
            == [-1, -1, 9, 20]
        )
        np.testing.assert_allclose(
            to_numpy(drawn.logprobs), [-math.inf, -math.inf, -math.log(2), 0], atol=1e-6
        )

    def test_padding_columns_are_never_chosen(self) -> None:
        values = np.zeros((2, 1056), np.float32)
        values[:, 1040], values[1, 7] = 9, 1
        bitmask = self.array(pack_token_bitmask(np.arange(1056)[None] == 0))
        options: dict[str, Any] = {"vocab_size": 1000, "backend": self.backend}
        masked = masked_argmax(self.array(values), bitmask, bitmask_indices=[0, -1], **options)
        free = masked_argmax(self.array(values), **options)
        assert to_numpy(masked).tolist() == to_numpy(free).tolist() == [0, 7]

    def test_choosing_in_a_very_wide_row(self) -> None:
        self.skip_if_emulated()
        values = np.zeros((2, 1_000_003), np.float32)
        values[0, [700_001, 999_999]] = values[1, -1] = 60
        bitmask = self.array(pack_token_bitmask(np.ones(values.shape, bool)))
        best = masked_argmax(self.array(values), bitmask, backend=self.backend)
        drawn = masked_sample(self.array(values), bitmask, top_k=9, seed=0, backend=self.backend)
        assert to_numpy(best).tolist() == [700_001, 1_000_002]
        assert to_numpy(drawn).tolist() in ([700_001, 1_000_002], [999_999, 1_000_002])
