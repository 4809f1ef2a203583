"""What is measured: shapes, masks, and where the bitmask starts."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from maskops.arrays.library import Array
from maskops.contract.spec import word_count
from maskops.dispatch.table.format import MASKED_COUNTS, MEASURED_VOCAB
from maskops.ops.bitmask import pack_token_bitmask

RECORDED_MASKS = Path(__file__).with_name("recorded_masks.npz")
_DISTINCT_RANDOM_ROWS = 64

Task = Literal["mask", "argmax", "sample"]
Source = Literal["device", "none", "pageable", "pinned", "pinned, non_blocking"]
Clock = Literal["gpu", "call", "finished"]

SUITE_CLOCKS: dict[str, Clock] = {
    "classic": "gpu",
    "call": "call",
    "call-forms": "call",
    "ragged": "gpu",
    "subset": "gpu",
    "host": "finished",
    "step": "finished",
    "busy": "gpu",
    "choose": "gpu",
    "sampler": "gpu",
    "sampler-idle": "finished",
    "sampler-hard": "gpu",
}
"""How each suite is timed on a GPU. On the CPU every clock is wall time."""

SUITES = tuple(SUITE_CLOCKS)
GPU_SUITES = ("call-forms", "host", "step", "busy", "sampler-idle")


class RowSettings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


USUAL, NUCLEUS = "top-k 50, top-p 0.9", "top-p 0.95"
FILTERS: dict[str, list[RowSettings]] = {
    "": [RowSettings()],
    USUAL: [RowSettings(0.7, 50, 0.9)],
    NUCLEUS: [RowSettings(top_p=0.95)],
    "top-k 1000, top-p 0.9": [RowSettings(1, 1000, 0.9)],
    "top-k 20000, top-p 0.9": [RowSettings(1, 20_000, 0.9)],
    "top-p 0.01": [RowSettings(top_p=0.01)],
    "min-p 0.05": [RowSettings(min_p=0.05)],
    "mixed": [
        RowSettings(0.7, 50, 0.9),
        RowSettings(top_p=0.95),
        RowSettings(0),
        RowSettings(1.2, min_p=0.05),
        RowSettings(1, 1000),
        RowSettings(0.8),
    ],
}
"""The rows of a batch take these settings in turn."""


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
    filters: str = ""
    logits: Literal["ranked", "flat", "equal"] = "ranked"
    logprobs: int | None = None
    index_tensor: bool = False

    @property
    def variant(self) -> str:
        is_resized = self.masked is not None and self.vocab != MEASURED_VOCAB
        notes = [
            f"vocabulary {self.vocab}" * is_resized,
            f"1 row in {self.every}" * (self.every > 1),
            "index tensor" * self.index_tensor,
            {"device": "", "none": "no mask"}.get(self.source, self.source),
            self.filters or self.task * (self.task != "mask"),
            f"{self.logits} logits" * (self.logits != "ranked"),
            f"logprobs {self.logprobs}" * (self.logprobs is not None),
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
                masks, steps, vocab = arrays["masks"], arrays["steps"], arrays["vocab_size"].item()
            if masks.dtype not in (np.int32, np.uint32) or masks.ndim != 2:
                raise ValueError(f"masks is {masks.ndim}-D {masks.dtype}; expected 2-D int32")
            if not isinstance(vocab, int) or not 0 < vocab <= 32 * masks.shape[1]:
                raise ValueError(f"vocab_size is {vocab}; expected 1 to {32 * masks.shape[1]}")
            if steps.dtype.kind not in "iu" or steps.ndim != 1 or not len(steps):
                raise ValueError("steps is empty, or is no 1-D integer array")
            if not 0 <= steps.min() <= steps.max() < len(masks):
                raise ValueError(f"steps names a row outside the {len(masks)} of masks")
        except (
            OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error
        ) as error:  # fmt: skip
            raise ValueError(
                f"{path} is no .npz of masks, steps and vocab_size: {error}"
            ) from error
        return Recording(np.ascontiguousarray(masks[:, : word_count(vocab)]), steps, vocab)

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
    filtered: list[dict[str, Any]] = [{"task": "sample", "filters": f} for f in (USUAL, NUCLEUS)]
    if suite in ("busy", "sampler", "sampler-idle", "sampler-hard"):
        batches, counts = (1, 8, 64, 256, 1024) if on_gpu else (1, 8, 64), (None,)
    if suite == "call":
        batches, counts = (1,), (None,)
    elif suite == "call-forms":
        batches, counts = (8,), (None,)
        variants += [{"every": 2}, {"every": 2, "index_tensor": True}, filtered[0]]
    elif suite == "busy":
        variants = [{"source": s} for s in ("pinned, non_blocking", "pageable")]
    elif suite == "sampler":
        variants = [
            f | extra
            for extra in (dict[str, Any](), {"source": "none"}, {"logprobs": 5})
            for f in filtered
        ]
    elif suite == "sampler-idle":
        variants = filtered
    elif suite == "sampler-hard":
        variants = [f | {"logits": logits} for logits in ("flat", "equal") for f in filtered]
        variants += [{"task": "sample", "filters": name} for name in list(FILTERS)[3:]]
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
