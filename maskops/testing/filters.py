"""Conformance of the kept sets and the log-probabilities, against the float64 reference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pytest

from maskops import Sampled, masked_sample, pack_token_bitmask
from maskops.arrays.library import HOST, Array
from maskops.arrays.lookup import to_numpy
from maskops.testing.cases import DTYPES, Target
from maskops.testing.reference import distribution

SHAPES = ("ranked", "clustered", "normal", "flat", "equal", "few values", "banned")
ORDERS = [("top_k",), (), ("min_p", "top_k"), ("min_p",)]


def shaped_logits(rng: np.random.Generator, shape: str, width: int, dtype: str) -> Array:
    """One row in float64, whose values are exact in `dtype`."""
    ranked = 20 - rng.uniform(1, 2.4) * np.log(np.arange(width) + 1)
    rows = {
        "ranked": rng.permutation(ranked),
        "clustered": ranked,
        "normal": 2 * rng.normal(size=width),
        "flat": 0.01 * rng.normal(size=width),
        "equal": np.zeros(width),
        "few values": rng.integers(-2, 1, width),
        "banned": np.where(np.arange(width) // 300 % 3, -60_000, rng.normal(size=width)),
    }
    return rows[shape].astype(np.float64).astype(DTYPES[dtype]).astype(np.float64)


def random_settings(rng: np.random.Generator, rows: int) -> dict[str, Array]:
    return {
        "temperature": rng.choice(np.array([0, 0.3, 0.7, 1, 1, 1, 2.5], np.float32), rows),
        "top_k": rng.choice([0, 0, -1, 1, 2, 50, 256, 257, 1000, 20_000, 2**40], rows),
        "top_p": rng.choice(np.array([1, 1, 0, 0.01, 0.5, 0.9, 0.95, 0.999], np.float32), rows),
        "min_p": rng.choice(np.array([0, 0, 0, 1e-4, 0.05, 1], np.float32), rows),
    }


def assert_row_matches(
    got: Sampled, values: Array, allowed: Array, settings: dict[str, Any], after: str
) -> None:
    """`got` holds one row's results."""
    is_greedy = settings["temperature"] == 0
    drawn = distribution(values, ~allowed, **{} if is_greedy else settings)
    if not len(drawn.order):
        assert (got.ids, got.logprobs, set(got.top_ids)) == (-1, -math.inf, {-1})
        return
    assert got.ids in drawn.order[: 1 if is_greedy else drawn.possibly_kept]
    if after != "filters":
        temperature = 1 if is_greedy or after == "mask" else settings["temperature"]
        drawn = distribution(values, ~allowed, temperature)
    order, log_weights, least, most = drawn
    listed = int((got.top_ids >= 0).sum())
    assert min(least, len(got.top_ids)) <= listed <= most
    assert got.top_ids[:listed].tolist() == order[:listed].tolist()
    assert (got.top_logprobs[listed:] == -math.inf).all()
    log_total = -got.top_logprobs[0]
    assert drawn.log_total(least) - 2e-5 <= log_total <= drawn.log_total(most) + 2e-5
    expected = np.r_[log_weights[:listed], log_weights[order == got.ids]] - log_total
    np.testing.assert_allclose(np.r_[got.top_logprobs[:listed], got.logprobs], expected, 1e-5, 2e-5)


class FilterTests(Target):
    def kept(
        self, logits: Array, allowed: Array = None, dtype: str = "float32", **settings: Any
    ) -> Any:
        """One row's kept tokens, best first."""
        bitmask = None if allowed is None else self.array(pack_token_bitmask(allowed))
        result = masked_sample(
            self.logits(logits, dtype), bitmask, logprobs=min(len(logits), 300),
            logprobs_after="filters", backend=self.backend, **settings,
        )  # fmt: skip
        tokens = [token for token in to_numpy(result.top_ids).tolist() if token >= 0]
        assert to_numpy(result.ids) in tokens
        return tokens

    @pytest.mark.parametrize("after", ["filters", "temperature", "mask"])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_mixed_settings_match_the_reference(self, dtype: str, after: str) -> None:
        rng = np.random.default_rng([*dtype.encode(), *after.encode()])
        calls = [(40, 50), (1999, 7), (9000, 1500), (140_000, 5), (300_001, 20)]
        calls = calls[: 2 if self.emulated else None if after == "filters" else 4]
        for number, (width, count) in enumerate(calls):
            rows = 3 if self.emulated else 40 if width < 10_000 or self.place != HOST else 6
            values = np.stack(
                [shaped_logits(rng, s, width, dtype) for s in rng.choice(SHAPES, rows)]
            )
            allowed = rng.random((rows, width)) < rng.choice([1, 1, 0.9, 0.3, 0.001], (rows, 1))
            settings, order = random_settings(rng, rows), ORDERS[(number + len(dtype)) % 4]
            result = masked_sample(
                self.logits(values, dtype), self.array(pack_token_bitmask(allowed)),
                **{name: self.array(column) for name, column in settings.items()},
                top_p_after=order, seed=number, logprobs=count, logprobs_after=after,  # type: ignore[arg-type]
                backend=self.backend,
            )  # fmt: skip
            arrays = [to_numpy(array) for array in result]
            assert [array.dtype for array in arrays] == [np.int64, np.float32] * 2
            for row in range(rows):
                own = {name: column[row].item() for name, column in settings.items()}
                got = Sampled(*(array[row] for array in arrays))
                assert_row_matches(
                    got, values[row], allowed[row], own | {"top_p_after": order}, after
                )

    @pytest.mark.parametrize(("top_p", "count"), [(0, 1), (1e-8, 1), (0.8, 2), (1, 3)])
    def test_top_p_among_fewer_tokens_than_top_k(self, top_p: float, count: int) -> None:
        logits = np.zeros(100, np.float32)
        logits[[10, 20, 30]] = np.log([0.7, 0.2, 0.1])
        assert self.kept(logits, logits != 0, top_k=50, top_p=top_p) == [10, 20, 30][:count]

    def test_top_k_cuts_a_tie_by_id(self) -> None:
        logits = np.isin(np.arange(4100), [3, 1500, 4000]) * 5.0
        assert self.kept(logits, np.arange(4100) != 3, "bfloat16", top_k=1) == [1500]
        assert self.kept(logits, None, "bfloat16", top_k=5) == [3, 1500, 4000, 0, 1]

    def test_top_p_after_names_its_total(self) -> None:
        logits = np.log(np.array([0.4, 0.3, 0.2, 0.1], np.float32))
        assert self.kept(logits, top_k=3, top_p=0.75) == [0, 1]
        assert self.kept(logits, top_k=3, top_p=0.75, top_p_after=()) == [0, 1, 2]
        assert self.kept(logits, min_p=0.4, top_p=0.75) == [0, 1, 2]
        assert self.kept(logits, min_p=0.4, top_p=0.75, top_p_after=["min_p"]) == [0, 1]

    def test_missing_logprobs(self) -> None:
        bitmask = self.array(np.array([0b1010], np.int32))
        result = masked_sample(self.array(np.ones(4)), bitmask, logprobs=5, backend=self.backend)
        assert to_numpy(result.top_ids).tolist() == [1, 3, -1, -1, -1]
        expected = [-math.log(2)] * 2 + [-math.inf] * 3
        np.testing.assert_allclose(to_numpy(result.top_logprobs), expected, rtol=1e-6)

    def test_a_bad_value_on_the_gpu_turns_its_filter_off(self) -> None:
        if self.place == HOST:
            pytest.skip("such host values are refused")
        logits = -np.arange(5.0)
        for name, value in [
            ("top_k", -7), ("top_p", math.nan), ("top_p", -0.5), ("min_p", math.nan), ("min_p", 1.5)
        ]:  # fmt: skip
            assert self.kept(logits, **{name: self.array([value])}) == [0, 1, 2, 3, 4]

    def test_the_default_order_is_that_of_transformers(self) -> None:
        transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
        rng = np.random.default_rng(0)
        for _ in range(3 if self.emulated else 40):
            logits = shaped_logits(rng, "normal", 300, "float32")
            temperature, top_p, min_p = rng.uniform([0.5, 0.3, 0], [1.5, 1, 0.1]).tolist()
            top_k, scores = int(rng.integers(2, 100)), torch.tensor(logits)[None]
            for warper in (
                transformers.TemperatureLogitsWarper(temperature),
                transformers.TopKLogitsWarper(top_k),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ):
                scores = warper(None, scores)
            kept = self.kept(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
            assert sorted(kept) == np.flatnonzero(np.isfinite(scores.numpy())).tolist()
