"""Measures every backend and tile, to make a section of the selector's table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from statistics import geometric_mean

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

GPU_BATCHES = (1, 8, 32, 64, 128, 512, 4096)
CPU_BATCHES = (1, 8, 64)

_NOISE = 1.02
"""A backend leads only by more than this, as each one in use costs an import and a compile."""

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
        # Recordings hold constrained rows only, while servers mix in free ones; the random
        # columns keep a tile that is slow on those from winning.
        columns[UNKNOWN] = _mean([times(dtype, batch, None), _mean(list(columns.values()))])
        for masked, measured in columns.items():
            cells.append(Cell("mask", itemsizes[dtype], batch, masked, _ranking(measured)))
        choosing = _mean([times(dtype, batch, None, "argmax"), times(dtype, batch, None, "sample")])
        cells.append(Cell("choose", itemsizes[dtype], batch, UNKNOWN, _ranking(choosing)))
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


def _mean(measurements: list[Times]) -> Times:
    common = [key for key in measurements[0] if all(key in times for times in measurements)]
    return {key: geometric_mean(times[key] for times in measurements) for key in common}


def _ranking(times: Times) -> tuple[Rank, ...]:
    best: dict[str, Rank] = {}
    for (name, tile), time in times.items():
        if name not in best or time < best[name].microseconds:
            best[name] = Rank(name, tile, round(time, 2))
    first = next(iter(best))
    slow = {e.name for e in registry.entries() if e.name in best and e.backend.starts_slowly}

    def standing(rank: Rank) -> tuple[bool, float]:
        return rank.backend in slow, rank.microseconds / (_NOISE if rank.backend == first else 1)

    return tuple(sorted(best.values(), key=standing))
