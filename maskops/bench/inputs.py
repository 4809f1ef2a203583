"""A workload's arrays, and the check that each result passes before it is timed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maskops.arrays.library import HOST, Array, Device, Library
from maskops.arrays.lookup import adopted, to_numpy
from maskops.bench.workloads import (
    FILTERS,
    Recording,
    RowSettings,
    Workload,
    changing_batches,
    words_of,
)
from maskops.contract.sampling import Sampled
from maskops.ops.bitmask import unpack_token_bitmask


class Step(NamedTuple):
    logits: Array
    bitmask: Array
    """None leaves every row free."""
    indices: list[int] | Array | None
    settings: dict[str, Array]
    """The sampler's keywords, each as an array with an entry for each row."""


class Inputs:
    def __init__(
        self, workload: Workload, recording: Recording, library: Library, device: Device
    ) -> None:
        self.workload, self.library, self.device = workload, library, device
        self.words = words_of(workload, recording)
        self._fresh = library.cast(self._logits(), workload.dtype)
        logits = library.empty(self._fresh.shape, workload.dtype, device)
        logits[...] = self._fresh
        bitmask = self._placed(self.words)
        self._allowed = unpack_token_bitmask(bitmask, workload.vocab) | (workload.source == "none")
        if workload.source == "none":
            bitmask = None
        elif workload.source != "device":
            bitmask = adopted(self.words, library, HOST)
            bitmask = bitmask if workload.source == "pageable" else bitmask.pin_memory()
        indices = list(range(0, workload.batch, workload.every)) if workload.every > 1 else None
        self.settings = self._settings() if workload.filters else {}
        placed = self._placed(np.array(indices)) if workload.index_tensor else indices
        self.steps = [Step(logits, bitmask, placed, self.settings)]
        if workload.suite == "step":
            batches = changing_batches(workload.batch)
            self.steps = [Step(logits[:size], bitmask[:size], rows, {}) for size, rows in batches]

    def _placed(self, array: Array) -> Array:
        return adopted(array, self.library, self.device)

    def _logits(self) -> Array:
        """For choosing, logits that fall with rank as a real model's do, in a random order."""
        workload, rng = self.workload, np.random.default_rng(self.workload.batch)
        shape = workload.batch, workload.vocab
        if self.library.name == "torch":
            torch, noise = self.library.module, self.library.empty(shape, "float32", self.device)
            noise.normal_(generator=torch.Generator(noise.device).manual_seed(0))
        else:
            noise = rng.standard_normal(shape, np.float32)
        if workload.task == "mask" or workload.logits != "ranked":
            return noise * {"ranked": 1, "flat": 0.01, "equal": 0}[workload.logits]
        slopes = self._placed(rng.uniform(1.2, 2.4, (workload.batch, 1)).astype(np.float32))
        ranks = self.library.cast(noise.argsort(-1), "float32")
        return 20 - slopes * self.library.module.log1p(ranks)

    def _settings(self) -> dict[str, Array]:
        batch, cycle = self.workload.batch, FILTERS[self.workload.filters]
        settings = {"seed": np.arange(batch) + 1000, "step": np.arange(batch) * 7}
        for (name, off), values in zip(
            RowSettings._field_defaults.items(), zip(*cycle, strict=True), strict=True
        ):
            if name == "temperature" or set(values) != {off}:
                settings[name] = np.resize(values, batch).astype("i4" if name == "top_k" else "f4")
        return {name: self._placed(values) for name, values in settings.items()}

    def is_right(self, step: Step, run: Callable[[], Array]) -> bool:
        xp, rows = self.library.module, len(step.logits)
        fresh, allowed = self._fresh[:rows], self._allowed[:rows]
        if step.indices is not None:
            listed = step.indices if isinstance(step.indices, list) else step.indices.tolist()
            allowed = allowed | self._placed(~np.isin(np.arange(rows), listed)[:, None])
        expected = xp.where(allowed, fresh, -math.inf)
        step.logits[...] = fresh
        result = run()
        if self.workload.task == "mask":
            return bool((step.logits == expected).all())
        ids = to_numpy(result.ids if isinstance(result, Sampled) else result).astype(np.int64)
        chosen = expected[self._placed(np.arange(rows)), self._placed(ids)]
        best = xp.amax(expected, axis=1)
        if self.workload.task == "argmax":
            return bool((chosen == best).all())
        return bool((self._passes_filters(expected, chosen, best) | (best == -math.inf)).all())

    def _passes_filters(self, masked: Array, chosen: Array, best: Array) -> Array:
        """With room for peers that leave out the temperature, or keep every tie at a cut."""
        passes, settings = chosen > -math.inf, self.settings
        is_ahead = masked > chosen[:, None]
        if "top_k" in settings:
            passes &= (is_ahead.sum(axis=1) < settings["top_k"]) | (settings["top_k"] == 0)
        if "top_p" in settings:
            weights = self.library.module.exp(self.library.cast(masked - best[:, None], "float32"))
            passes &= (weights * is_ahead).sum(axis=1) < (settings["top_p"] + 0.02) * weights.sum(
                axis=1
            )
        if "min_p" in settings:
            passes &= self.library.module.exp(chosen - best) >= settings["min_p"] ** 1.3
        return passes
