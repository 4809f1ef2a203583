"""Conformance of the draw itself: seeded goodness of fit, and what a seed promises."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pytest

from maskops import masked_sample, pack_token_bitmask
from maskops.arrays.library import HOST, Array
from maskops.arrays.lookup import library_named, to_numpy
from maskops.testing.cases import DTYPES, Guarded, Target
from maskops.testing.filters import random_settings, shaped_logits
from maskops.testing.reference import distribution

FILTERED_DRAWS: list[tuple[str, dict[str, Any]]] = [
    ("flat", {"top_k": 6}),
    ("flat", {"top_k": 40, "top_p": 0.2}),
    ("flat", {"top_k": 700}),
    ("flat", {"top_k": 700, "top_p": 0.6}),
    ("normal", {"top_k": 300, "top_p": 0.9, "min_p": 0.01, "top_p_after": ("min_p", "top_k")}),
    ("normal", {"top_k": 20, "top_p": 0.3, "top_p_after": ()}),
    ("normal", {"top_p": 0.8, "min_p": 0.1, "top_p_after": ("min_p",)}),
    ("normal", {"min_p": 0.2}),
    ("flat", {"top_p": 0.005}),
    ("ranked", {"top_p": 0.95, "temperature": 1.5}),
    ("ranked", {"top_k": 600, "top_p": 0.9, "temperature": 3.0}),
    ("equal", {"top_k": 9}),
    ("equal", {"top_p": 0.3}),
    ("few values", {"top_k": 1100, "top_p": 0.7}),
]


def _assert_fits(counts: Array, probabilities: Array) -> None:
    """Pearson's test, which a right sampler fails about once in three million seeds."""
    expected = probabilities * counts.sum()
    statistic, freedom = ((counts - expected) ** 2 / expected).sum(), len(counts) - 1
    spread = 2 / (9 * freedom)
    assert statistic < freedom * (1 - spread + 5 * math.sqrt(spread)) ** 3, (counts, expected)


class DrawTests(Target):
    def draws(self, logits: Array, allowed: Array, rows: int, dtype: str, **options: Any) -> Array:
        """Many rows that share one row's memory."""
        library = library_named(self.library)
        repeated = library.module.broadcast_to(self.logits(logits, dtype), (rows, len(logits)))
        bitmask = self.array(pack_token_bitmask(allowed)[None])
        masks = self.array(np.zeros(rows, np.int32))
        return to_numpy(
            masked_sample(repeated, bitmask, bitmask_indices=masks, backend=self.backend, **options)
        )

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
        self.skip_if_emulated()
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

    @pytest.mark.parametrize(("shape", "settings"), FILTERED_DRAWS, ids=str)
    def test_filtered_draws_fit(self, shape: str, settings: dict[str, Any]) -> None:
        rng, width = np.random.default_rng(1), 2000
        logits, allowed = shaped_logits(rng, shape, width, "float32"), rng.random(width) < 0.9
        rows = 12 if self.emulated else 3000 if self.place == HOST else 40_000
        ids = self.draws(logits, allowed, rows, "float32", seed=2, **settings)
        order, log_weights, kept, possibly_kept = distribution(logits, ~allowed, **settings)
        ranks = np.argsort(np.r_[order, np.flatnonzero(~allowed)])[ids]
        assert ranks.max() < possibly_kept
        if not self.emulated:
            shares = np.exp(log_weights[:kept]) / np.exp(log_weights[:kept]).sum()
            bins = np.unique((16 * (np.cumsum(shares) - shares)).astype(int), return_inverse=True)[
                1
            ]
            _assert_fits(np.bincount(bins[ranks.clip(max=kept - 1)]), np.bincount(bins, shares))

    def test_a_long_tail_keeps_its_share(self) -> None:
        if self.place == HOST:
            pytest.skip("too slow without a GPU")
        logits = np.r_[0, np.full(131_071, -20)]
        draws = [
            self.draws(logits, logits < 1, 2000, "bfloat16", seed=1, step=n) for n in range(200)
        ]
        assert 60 < np.count_nonzero(draws) < 160  # 108 are due.

    def test_steps_of_one_seed_are_independent(self) -> None:
        rows = 40 if self.emulated else 4000
        steps, seeds = np.arange(rows), np.full(rows, 42)
        first, second = (
            self.draws(np.zeros(2), np.ones(2, bool), rows, "float32", seed=seeds, step=steps + n)
            for n in (0, 1)
        )
        assert first[1:].tolist() == second[:-1].tolist()
        _assert_fits(np.bincount((2 * first + second)[::2], minlength=4), np.full(4, 1 / 4))

    @pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
    def test_a_seeded_row_draws_the_same_anywhere(self, dtype: str) -> None:
        rng, (rows, width) = np.random.default_rng(5), (4, 1500) if self.emulated else (24, 9001)
        logits = np.stack([shaped_logits(rng, "normal", width, dtype) for _ in range(rows)])
        bitmask = pack_token_bitmask(rng.random((rows, width)) < 0.7)
        settings = random_settings(rng, rows) | {"seed": rng.integers(-(2**63), 2**63, rows)}
        settings["step"] = rng.integers(0, 2**40, rows)

        def draw(
            picks: Array, arrangement: str = "contiguous", shift: int = 0, **extra: Any
        ) -> Any:
            values = Guarded(logits[picks].astype(DTYPES[dtype]), arrangement, 64 + shift, 64)
            own = {name: self.array(column[picks]) for name, column in settings.items()}
            placed = values.place(self.library, self.place, dtype), self.array(bitmask[picks])
            return masked_sample(*placed, backend=self.backend, **own | extra)

        every, shuffled = np.arange(rows), rng.permutation(rows)[1:]
        expected = to_numpy(draw(every))
        assert to_numpy(draw(shuffled, "padded", 3)).tolist() == expected[shuffled].tolist()
        assert to_numpy(draw(every, "transposed")).tolist() == expected.tolist()
        with_logprobs = draw(every, logprobs=3, logprobs_after="filters")
        assert to_numpy(with_logprobs.ids).tolist() == expected.tolist()
        for row in range(3):
            numbers = {name: column[row].item() for name, column in settings.items()}
            assert to_numpy(draw(every[row:], **numbers))[0] == expected[row]
        absent = to_numpy(draw(every, top_k=None, min_p=None))
        assert absent.tolist() == to_numpy(draw(every, top_k=0, min_p=0.0)).tolist()
        settings["top_k"] = np.where(every == 0, 0, 3)  # One row changes how a batch is served.
        assert to_numpy(draw(every))[1:].tolist() == to_numpy(draw(every[1:])).tolist()

    @pytest.mark.parametrize("on_host", [True, False])
    def test_each_row_has_its_own_temperature(self, on_host: bool) -> None:
        temperatures: Any = [0, 1e-30, math.inf] * 6
        logits = np.r_[np.zeros(90), 30, 99, -math.inf]
        temperature = temperatures if on_host else self.array(np.array(temperatures))
        ids = self.draws(logits, logits != 99, 18, "float32", temperature=temperature, seed=5)
        assert set(ids[0::3]) == set(ids[1::3]) == {90}
        assert len(set(ids[2::3])) > 3
        assert ids.max() == 90
