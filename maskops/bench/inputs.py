"""A workload's arrays, and the check that each result passes before it is timed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maskops.arrays import library_of
from maskops.bench.workloads import Recording, Workload, changing_batches, words_of
from maskops.bitmask import unpack_token_bitmask
from maskops.layout import HOST, Array, Device, Library


class Step(NamedTuple):
    logits: Array
    bitmask: Array
    indices: list[int] | None


class Inputs:
    def __init__(
        self, workload: Workload, recording: Recording, library: Library, device: Device
    ) -> None:
        self.workload, self.library, self.device = workload, library, device
        self.words = words_of(workload, recording)
        shape = workload.batch, workload.vocab
        if library.name == "torch":
            self._fresh = library.empty(shape, workload.dtype, device).normal_()
        else:
            self._fresh = np.random.default_rng(0).standard_normal(shape).astype(workload.dtype)
        logits = library.empty(shape, workload.dtype, device)
        logits[...] = self._fresh
        bitmask = library.adopt(self.words, device)
        self._allowed = unpack_token_bitmask(bitmask, workload.vocab)
        if workload.source != "device":
            bitmask = library.adopt(self.words, HOST)
            bitmask = bitmask if workload.source == "pageable" else bitmask.pin_memory()
        indices = list(range(0, workload.batch, workload.every)) if workload.every > 1 else None
        self.steps = [Step(logits, bitmask, indices)]
        if workload.suite == "step":
            batches = changing_batches(workload.batch)
            self.steps = [Step(logits[:size], bitmask[:size], rows) for size, rows in batches]

    def is_right(self, step: Step, run: Callable[[], Array]) -> bool:
        xp, rows = self.library.module, len(step.logits)
        fresh, allowed = self._fresh[:rows], self._allowed[:rows]
        if step.indices is not None:
            is_free = ~np.isin(np.arange(rows), step.indices)[:, None]
            allowed = allowed | self.library.adopt(is_free, self.device)
        expected = xp.where(allowed, fresh, -math.inf)
        step.logits[...] = fresh
        ids = run()
        if self.workload.task == "mask":
            return bool((step.logits == expected).all())
        ids = self.library.adopt(library_of(ids).to_numpy(ids), self.device)
        chosen = expected[self.library.adopt(np.arange(rows), self.device), ids]
        best = xp.amax(expected, axis=1)
        if self.workload.task == "argmax":
            return bool((chosen == best).all())
        return bool(((chosen > -math.inf) | (best == -math.inf)).all())
