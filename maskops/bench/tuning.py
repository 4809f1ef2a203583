"""Measures every backend and tile, to make a section of the selector's table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

from tqdm import tqdm

from maskops.arrays.library import HOST, Device, Library
from maskops.bench.inputs import Inputs
from maskops.bench.runner import WrongResultError, versions
from maskops.bench.timing import measure
from maskops.bench.workloads import NUCLEUS, USUAL, Recording, Workload
from maskops.contract.backend import Tile
from maskops.contract.sampling import Sampling, features_of
from maskops.contract.selection import every_row
from maskops.contract.spec import describe
from maskops.dispatch import registry
from maskops.dispatch.operations import CHOOSE, MASK, Operation
from maskops.dispatch.selector import Choice, attempt, refusal
from maskops.dispatch.table.format import (
    MASKED_COUNTS,
    MEASURED_VOCAB,
    UNKNOWN,
    Cell,
    Rank,
    Section,
)
from maskops.dispatch.table.sources import hardware_name

GPU_BATCHES = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
CPU_BATCHES = (1, 8, 64)

_STEP_MICROSECONDS = 40
"""About the least that follows masking in a decode step. A loss counts as a share of the two."""

_NOISE = 0.004
"""A backend leads only by more than this share, as each in use costs an import and a compile."""

Times = dict[tuple[str, Tile], float]


# Recordings hold constrained rows only, while servers mix in free ones. The random masks keep a
# tile that is slow on those from winning.
_COLUMNS: dict[Operation, dict[str, list[tuple[int, dict[str, Any]]]]] = {
    MASK: {
        **{name: [(1, {"masked": count})] for name, count in MASKED_COUNTS.items()},
        UNKNOWN: [(6, {}), *((1, {"masked": count}) for count in MASKED_COUNTS.values())],
    },
    CHOOSE: {
        UNKNOWN: [
            (2, {"task": "argmax"}),
            (3, {"task": "sample", "filters": USUAL}),
            (2, {"task": "sample", "filters": NUCLEUS}),
            (1, {"task": "sample", "filters": USUAL, "masked": MASKED_COUNTS["few"]}),
        ]
    },
}
"""For each operation and masked count, the weighted workloads that a cell is fitted to."""


def tune(
    library: Library,
    device: Device,
    recording: Recording,
    batches: Sequence[int] | None,
    seconds: float,
    operations: Sequence[Operation] = (MASK, CHOOSE),
) -> Section:
    @cache
    def times(
        operation: Operation, dtype: str, batch: int, masked: Any = None, **rest: Any
    ) -> Times:
        vocab = recording.vocab if masked is None else MEASURED_VOCAB
        inputs = Inputs(
            Workload("tune", dtype, batch, masked, vocab, **rest), recording, library, device
        )
        return dict(_measure_all(operation, inputs, seconds))

    itemsizes = {"float32": 4, "bfloat16" if library.name == "torch" else "float16": 2}
    points = list(product(itemsizes, batches or (CPU_BATCHES if device == HOST else GPU_BATCHES)))
    cells = []
    for dtype, batch in tqdm(points, desc=f"tune {device}", unit="cell", leave=False, disable=None):
        for operation in operations:
            for masked, workloads in _COLUMNS[operation].items():
                weighted = [
                    (n, times(operation, dtype, batch, **fields)) for n, fields in workloads
                ]
                cells.append(
                    Cell(operation.name, itemsizes[dtype], batch, masked, _ranking(weighted))
                )
    return Section(device.kind, hardware_name(library, device), versions(), tuple(cells))


def _measure_all(
    operation: Operation, inputs: Inputs, seconds: float
) -> Iterator[tuple[tuple[str, Tile], float]]:
    (step,), settings = inputs.steps, inputs.settings
    features, rest = frozenset[str](), []
    if not operation.writes:
        features = features_of(
            **{name: settings[name] for name in settings.keys() - {"seed", "step"}}
        )
        rest = [Sampling(**settings)]
    spec = describe(step.logits, step.bitmask, sampling=features)
    selection = every_row(*[len(step.logits)] * 2)
    for entry in registry.entries():
        if refusal(entry, spec):
            continue
        if settings and not features <= entry.backend().fuses:
            continue  # The plain sampler is the same for all; argmax alone ranks them.
        for tile in entry.backend().tiles(operation.name):
            choice = attempt(entry, operation, spec, tile)
            if isinstance(choice, Choice):
                call = partial(choice.launch, step.logits, step.bitmask, selection, *rest)
                if not inputs.is_right(step, call):
                    raise WrongResultError(f"{entry.name} {tile} is wrong on {inputs.workload}")
                yield (entry.name, tile), measure(inputs, [call], seconds)


def _ranking(weighted: list[tuple[int, Times]]) -> tuple[Rank, ...]:
    """Each backend with its best tile, and its time on the first workload."""
    shown = weighted[0][1]

    def loss(key: tuple[str, Tile]) -> float:
        """A root mean square, so that one bad workload outweighs small gains on the others."""
        squares = 0.0
        for weight, times in weighted:
            least = min(times.values(), default=0)
            squares += (
                weight * ((times.get(key, math.inf) - least) / (least + _STEP_MICROSECONDS)) ** 2
            )
        return math.sqrt(squares / sum(weight for weight, _ in weighted))

    names = list(dict.fromkeys(name for name, _ in shown))
    best = [min((key for key in shown if key[0] == name), key=loss) for name in names]
    slow = {e.name for e in registry.entries() if e.name in names and e.backend().starts_slowly}
    best.sort(
        key=lambda key: (key[0] in slow, loss(key) + _NOISE * (key[0] != names[0]), shown[key])
    )
    return tuple(Rank(*key, round(shown[key], 2)) for key in best)
