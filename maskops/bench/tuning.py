"""Measures every backend and tile, to make a section of the selector's table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from tqdm import tqdm

from maskops import registry
from maskops.backend import Draw, Operation, Tile
from maskops.bench.inputs import Inputs
from maskops.bench.runner import WrongResultError, versions
from maskops.bench.timing import measure
from maskops.bench.workloads import Recording, Task, Workload
from maskops.layout import HOST, Device, Library
from maskops.rows import every_row
from maskops.selector import Choice, attempt, refusal
from maskops.spec import describe
from maskops.table import MASKED_COUNTS, MEASURED_VOCAB, UNKNOWN, Cell, Rank, Section
from maskops.tables_in_use import hardware_name

GPU_BATCHES = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
CPU_BATCHES = (1, 8, 64)

_STEP_MICROSECONDS = 40
"""About the least that follows masking in a decode step. A loss counts as a share of the two."""

_NOISE = 0.004
"""A backend leads only by more than this share, as each in use costs an import and a compile."""

Times = dict[tuple[str, Tile], float]


def tune(
    library: Library,
    device: Device,
    recording: Recording,
    batches: Sequence[int] | None,
    seconds: float,
) -> Section:
    def times(dtype: str, batch: int, masked: int | None, task: Task = "mask") -> Times:
        vocab = recording.vocab if masked is None else MEASURED_VOCAB
        workload = Workload("tune", dtype, batch, masked, vocab, task=task)
        return dict(_measure_all(Inputs(workload, recording, library, device), seconds))

    itemsizes = {"float32": 4, "bfloat16" if library.name == "torch" else "float16": 2}
    points = list(product(itemsizes, batches or (CPU_BATCHES if device == HOST else GPU_BATCHES)))
    cells = []
    for dtype, batch in tqdm(points, desc=f"tune {device}", unit="cell", leave=False, disable=None):
        columns = {name: times(dtype, batch, count) for name, count in MASKED_COUNTS.items()}
        cell = partial(Cell, itemsize=itemsizes[dtype], batch=batch)
        for masked, column in columns.items():
            cells.append(cell("mask", masked=masked, ranking=_ranking([(1, column)])))
        # Recordings hold constrained rows only, while servers mix in free ones; the random
        # columns keep a tile that is slow on those from winning.
        mixed = [(6, times(dtype, batch, None)), *((1, column) for column in columns.values())]
        cells.append(cell("mask", masked=UNKNOWN, ranking=_ranking(mixed)))
        choosing = [
            (3, times(dtype, batch, None, "argmax")),
            (1, times(dtype, batch, None, "sample")),
            (1, times(dtype, batch, MASKED_COUNTS["half"], "argmax")),
        ]
        cells.append(cell("choose", masked=UNKNOWN, ranking=_ranking(choosing)))
    return Section(device.kind, hardware_name(library, device), versions(), tuple(cells))


def _measure_all(inputs: Inputs, seconds: float) -> Iterator[tuple[tuple[str, Tile], float]]:
    (step,), task = inputs.steps, inputs.workload.task
    operation: Operation = "mask" if task == "mask" else "choose"
    spec, selection = describe(step.logits, step.bitmask), every_row(*[len(step.logits)] * 2)
    draw = {"mask": [], "argmax": [Draw()], "sample": [Draw(1.0)]}[task]
    for entry in registry.entries():
        for tile in [] if refusal(entry, operation, spec) else entry.backend.tiles(operation):
            choice = attempt(entry, operation, spec, tile)
            if isinstance(choice, Choice):
                call = partial(choice.launch, step.logits, step.bitmask, selection, *draw)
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
            least = min(times.values())
            squares += (
                weight * ((times.get(key, math.inf) - least) / (least + _STEP_MICROSECONDS)) ** 2
            )
        return math.sqrt(squares / sum(weight for weight, _ in weighted))

    names = list(dict.fromkeys(name for name, _ in shown))
    best = [min((key for key in shown if key[0] == name), key=loss) for name in names]
    slow = {e.name for e in registry.entries() if e.name in names and e.backend.starts_slowly}
    best.sort(key=lambda key: (key[0] in slow, loss(key) + (0 if key[0] == names[0] else _NOISE)))
    return tuple(Rank(*key, round(shown[key], 2)) for key in best)
