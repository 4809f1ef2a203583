"""Conformance of `masked_argmax`, exactly, and of `masked_sample`, by seeded goodness of fit."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from maskops import masked_argmax, masked_sample, pack_token_bitmask
from maskops.arrays import library_named, library_of
from maskops.backend import Draw
from maskops.layout import HOST, Array
from maskops.testing.cases import Call, Case, Target, to_numpy
from maskops.testing.masking import KNOWN_TRAPS, tile_cases
from maskops.testing.reference import best_token


def _best_tokens(call: Call) -> list[int]:
    with np.errstate(invalid="ignore"):
        rows = call.guarded.values.astype(np.float64).tolist()
    offset = call.options.get("vocab_offset", 0)
    return [best_token(*pair, offset) for pair in zip(rows, call.forbidden.tolist(), strict=True)]


def _assert_fits(counts: Array, probabilities: Array) -> None:
    """Pearson's test, which a right sampler fails about once in three million seeds."""
    expected = probabilities * counts.sum()
    statistic, freedom = ((counts - expected) ** 2 / expected).sum(), len(counts) - 1
    spread = 2 / (9 * freedom)
    assert statistic < freedom * (1 - spread + 5 * math.sqrt(spread)) ** 3, (counts, expected)


class ChoosingTests(Target):
    def check_choosing(self, case: Case) -> None:
        if self.emulated and case.width > 20_000:
            pytest.skip("too large to emulate")
        call = Call(case, self)
        best = masked_argmax(call.logits, call.bitmask, **call.options)
        layout = library_of(best).layout(best)
        assert (layout.library.name, layout.device) == (self.library, self.place)
        assert (layout.dtype, tuple(best.shape)) == ("int64", tuple(call.logits.shape[:-1]))
        expected = _best_tokens(call)
        assert to_numpy(best).ravel().tolist() == expected

        drawn = masked_sample(call.logits, call.bitmask, seed=case.seed, **call.options)
        offset = case.options.get("vocab_offset", 0)
        for row, token in enumerate(to_numpy(drawn).ravel().tolist()):
            if expected[row] == -1 or not math.isfinite(
                call.guarded.values[row, expected[row] - offset]
            ):
                assert token == expected[row]
            else:
                assert 0 <= token - offset < case.width
                assert not call.forbidden[row, token - offset]
                assert call.guarded.values[row, token - offset] > -math.inf
        call.assert_as_on_host()

    def test_random_choices_match_the_reference(self) -> None:
        self.for_random_cases(self.check_choosing)

    @pytest.mark.parametrize("name", KNOWN_TRAPS)
    def test_choosing_in_a_known_trap(self, name: str) -> None:
        self.check_choosing(replace(KNOWN_TRAPS[name], seed=1))

    def test_choosing_with_every_tile(self) -> None:
        for choose, call, arguments in tile_cases(self, "choose"):
            assert to_numpy(choose(*arguments, Draw())).tolist() == _best_tokens(call)

    def test_choosing_in_a_very_wide_row(self) -> None:
        if self.emulated:
            pytest.skip("too large to emulate")
        values = np.zeros((2, 1_000_003), np.float32)
        values[0, [700_001, 999_999]] = values[1, -1] = 60
        bitmask = self.array(pack_token_bitmask(np.ones(values.shape, bool)))
        best = masked_argmax(self.array(values), bitmask, backend=self.backend)
        drawn = masked_sample(self.array(values), bitmask, seed=0, backend=self.backend)
        assert to_numpy(best).tolist() == [700_001, 1_000_002]
        assert to_numpy(drawn).tolist() in ([700_001, 1_000_002], [999_999, 1_000_002])

    def draws(self, logits: Array, allowed: Array, rows: int, dtype: str, **options: Any) -> Array:
        """Many rows that share one row's memory."""
        library = library_named(self.library)
        row = library.cast(self.array(logits.astype(np.float32)), dtype)
        repeated = library.module.broadcast_to(row, (rows, len(logits)))
        bitmask = self.array(pack_token_bitmask(allowed)[None])
        options |= {
            "bitmask_indices": self.array(np.zeros(rows, np.int32)),
            "backend": self.backend,
        }
        return to_numpy(masked_sample(repeated, bitmask, **options))

    @pytest.mark.parametrize(("dtype", "temperature"), [("float32", 0.7), ("bfloat16", 2.0)])
    def test_draws_fit_the_softmax_over_a_large_vocabulary(
        self, dtype: str, temperature: float
    ) -> None:
        """Groups of very different sizes show a mistake in any level of a staged draw."""
        width, rows = (
            (3000, 100) if self.emulated else (128_000, 1000 if self.place == HOST else 8000)
        )
        groups = np.full(width, -1)
        groups[width // 3 : 2 * width // 3 : 3] = 0
        groups[40:70], groups[5], groups[6], groups[-1], groups[-900:-800:2] = 1, 2, 3, 4, 5
        sizes = np.bincount(groups[groups >= 0])
        levels = (
            np.round(4 * temperature * np.log([3, 2, 1, 2, 1, 1] / sizes)) / 4
        )  # Exact in 16 bits.
        logits = np.where(groups >= 0, levels[groups], 50)
        ids = self.draws(logits, groups >= 0, rows, dtype, temperature=temperature, seed=3)
        assert (groups[ids] >= 0).all()
        masses = sizes * np.exp(levels / temperature)
        _assert_fits(np.bincount(groups[ids], minlength=6), masses / masses.sum())
        spread = ids[groups[ids] == 0] - width // 3
        _assert_fits(np.bincount(spread * 12 // width, minlength=4), np.full(4, 1 / 4))

    def test_unlikely_tokens_are_drawn_at_their_rate(self) -> None:
        if self.emulated:
            pytest.skip("too large to emulate")
        logits = np.array([0, -2, 9, -5, -7, -8.5])
        allowed = logits != 9
        ids = self.draws(logits, allowed, 200_000, "float32", seed=11)
        counts, weights = np.bincount(ids, minlength=6), np.exp(logits[allowed])
        assert counts[2] == 0
        _assert_fits(counts[allowed], weights / weights.sum())

    def test_seeds(self) -> None:
        def draw(seed: Any) -> list[int]:
            return self.draws(np.zeros(64), np.ones(64, bool), 8, "float32", seed=seed).tolist()

        assert draw(7) == draw(7) == draw(self.array(np.array([7], np.int64))) != draw(8)
        assert draw(2**40) != draw(2**41)
        assert draw(None) != draw(None)
        assert len(set(draw(7))) > 1

    def test_a_seeded_draw_does_not_depend_on_the_layout(self) -> None:
        draws = []
        layouts: list[dict[str, Any]] = [{}, {"misalignment": 3}, {"arrangement": "transposed"}]
        for layout in layouts:
            call = Call(Case(6, 2400, "bfloat16", "half", **layout), self)
            draws.append(to_numpy(masked_sample(call.logits, call.bitmask, seed=1, **call.options)))
        assert draws[0].tolist() == draws[1].tolist() == draws[2].tolist()

    @pytest.mark.parametrize("on_host", [True, False])
    def test_each_row_has_its_own_temperature(self, on_host: bool) -> None:
        heat: Any = [0, 1e-30, math.inf] * 6
        logits = np.r_[np.zeros(90), 30, 99, -math.inf]
        temperature = heat if on_host else self.array(np.array(heat))
        ids = self.draws(logits, logits != 99, 18, "float32", temperature=temperature, seed=5)
        assert set(ids[0::3]) == set(ids[1::3]) == {90}
        assert len(set(ids[2::3])) > 3
        assert ids.max() == 90
