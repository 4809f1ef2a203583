"""What is measured: shapes, masks, and where the bitmask starts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from maskops.bitmask import pack_token_bitmask
from maskops.layout import Array
from maskops.table import MASKED_COUNTS, MEASURED_VOCAB

RECORDED_MASKS = Path(__file__).with_name("recorded_masks.npz")
SUITES = ("classic", "call", "ragged", "subset", "host", "step", "choose")
GPU_SUITES = ("host", "step")
_DISTINCT_RANDOM_ROWS = 64

Task = Literal["mask", "argmax", "sample"]
Source = Literal["device", "pageable", "pinned", "pinned, non_blocking"]


@dataclass(frozen=True)
class Workload:
    suite: str
    dtype: str
    batch: int
    masked: int | None
    """Random tokens masked in each row; None takes recorded masks."""
    vocab: int = MEASURED_VOCAB
    every: int = 1
    """Masks every n-th row, through `indices`."""
    source: Source = "device"
    task: Task = "mask"

    @property
    def variant(self) -> str:
        notes = [
            f"vocabulary {self.vocab}"
            if self.masked is not None and self.vocab != MEASURED_VOCAB
            else "",
            f"1 row in {self.every}" if self.every > 1 else "",
            self.source if self.source != "device" else "",
            self.task if self.task != "mask" else "",
        ]
        return ", ".join(filter(None, notes))

    def __str__(self) -> str:
        masked = "real" if self.masked is None else self.masked
        return (
            f"{self.suite} {self.dtype} batch {self.batch} masked {masked} {self.variant}".strip()
        )


@dataclass(frozen=True)
class Recording:
    """The distinct bitmask rows of some real decodes, and the row that each step took."""

    masks: Array
    steps: Array
    vocab: int

    @staticmethod
    def load(path: Path) -> Recording:
        try:
            with np.load(path) as arrays:
                recording = Recording(arrays["masks"], arrays["steps"], int(arrays["vocab_size"]))
            recording.masks[recording.steps, (recording.vocab - 1) // 32]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{path} is no .npz of masks, steps and vocab_size: {error}"
            ) from error
        return recording

    def batch(self, rows: int) -> Array:
        return self.masks[np.random.default_rng(rows).choice(self.steps, rows)].view(np.int32)


@lru_cache(maxsize=8)
def _random_rows(vocab: int, masked: int) -> Array:
    rng = np.random.default_rng(masked)
    allowed = np.ones((_DISTINCT_RANDOM_ROWS, vocab), bool)
    for row in allowed:
        row[rng.choice(vocab, masked, replace=False)] = False
    return pack_token_bitmask(allowed)


def words_of(workload: Workload, recording: Recording) -> Array:
    if workload.masked is None:
        return recording.batch(workload.batch)
    rows = _random_rows(workload.vocab, workload.masked)
    return rows[np.arange(workload.batch) % len(rows)]


def changing_batches(largest: int) -> list[tuple[int, list[int]]]:
    """A server's steps: each one's batch size, and which of its rows are constrained."""
    rng = np.random.default_rng(largest)
    sizes = rng.integers((largest + 1) // 2, largest + 1, 16).tolist()
    return [(n, sorted(rng.choice(n, (n + 1) // 2, replace=False).tolist())) for n in sizes]


@dataclass(frozen=True)
class Shapes:
    """What the user asked for; None leaves each suite its own."""

    dtypes: Sequence[str]
    batches: Sequence[int] | None = None
    masked: Sequence[int | None] | None = None
    vocabs: Sequence[int] | None = None
    every: int | None = None


def suite_workloads(
    suite: str, shapes: Shapes, on_gpu: bool, real_vocab: int
) -> Iterator[Workload]:
    batches: Sequence[int] = (1, 8, 64, 512, 4096) if on_gpu else (1, 8, 64)
    vocabs: Sequence[int] = (MEASURED_VOCAB,)
    counts: Sequence[int | None] = (*MASKED_COUNTS.values(), None)
    variants: list[dict[str, Array]] = [{}]
    if suite == "call":
        batches, counts = (1,), (None,)
    elif suite == "ragged":
        batches, vocabs, counts = (512 if on_gpu else 8,), (128_001, 128_010, 50_257), counts[:3]
    elif suite == "subset":
        batches, counts, variants = (64,), (1024, 120_000), [{"every": 4}]
    elif suite == "host":
        batches, counts = (1, 64, 512), (None,)
        variants = [{"source": s} for s in ("pinned, non_blocking", "pinned", "pageable")]
        variants.append({"source": "pageable", "every": 4})
    elif suite == "step":
        batches, counts = (8, 64, 512), (None,)
        variants = [{"source": s} for s in ("pinned, non_blocking", "pageable")]
    elif suite == "choose":
        variants = [{"task": "argmax"}, {"task": "sample"}]

    seen = set()
    for variant, dtype, vocab, batch, count in product(
        variants,
        shapes.dtypes,
        shapes.vocabs or vocabs,
        shapes.batches or batches,
        shapes.masked or counts,
    ):
        if count is not None and not shapes.masked:
            count = max(1, count * vocab // MEASURED_VOCAB)
        if count is not None and count > vocab:
            raise ValueError(f"cannot mask {count} tokens of a vocabulary of {vocab}")
        workload = Workload(
            suite, dtype, batch, count, real_vocab if count is None else vocab, **variant
        )
        workload = replace(workload, every=shapes.every or workload.every)
        if workload not in seen:
            seen.add(workload)
            yield workload
