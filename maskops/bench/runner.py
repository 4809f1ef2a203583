"""Checks, then times, each contender on each workload."""

from __future__ import annotations

import importlib.metadata
import platform
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from tqdm import tqdm

import maskops
from maskops.arrays.library import HOST, Device, Library
from maskops.bench.contenders import Call, Contender
from maskops.bench.inputs import Inputs
from maskops.bench.timing import measure, memory_floor
from maskops.bench.workloads import Recording, Workload
from maskops.runtime import internals

_TURNS = 5
_PACKAGES = (
    "numpy", "torch", "triton", "cupy-cuda13x", "cupy-cuda12x", "numba", "numba-cuda",
    "xgrammar", "llguidance", "outlines-core", "vllm", "flashinfer-python",
)  # fmt: skip


class WrongResultError(RuntimeError):
    pass


@dataclass
class Row:
    workload: Workload
    ours: dict[str, float] = field(default_factory=dict)
    peers: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    floor: float | None = None

    @property
    def times(self) -> dict[str, float]:
        return self.ours | self.peers


def versions() -> dict[str, str]:
    found = {"maskops": maskops.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def allow_recompiles(library: Library) -> None:
    """Past dynamo's default limit a torch.compile peer runs eagerly, which is not its speed."""
    if library.name == "torch":
        internals.dynamo_config.recompile_limit = 256


def checked_calls(contender: Contender, inputs: Inputs) -> list[Call]:
    """A call for each step, each seen to be right; none if the contender has no such call."""
    calls = []
    for step in inputs.steps:
        call = contender.bind(inputs.workload, step)
        if call is None:
            return []
        with warnings.catch_warnings():
            if contender.is_peer:
                warnings.simplefilter("ignore")
            if not inputs.is_right(step, call):
                raise WrongResultError(f"{contender.name} is wrong on {inputs.workload}")
        calls.append(call)
    return calls


def run(
    workloads: Iterable[Workload],
    contenders: Sequence[Contender],
    recording: Recording,
    library: Library,
    device: Device,
    seconds: float,
) -> list[Row]:
    allow_recompiles(library)
    rows: list[Row] = []
    unusable: set[str] = set()
    has_worked: set[str] = set()
    for workload in tqdm(list(workloads), desc="bench", unit="cell", leave=False, disable=None):
        inputs, row = Inputs(workload, recording, library, device), Row(workload)
        checked: dict[Contender, list[Call]] = {}
        for contender in contenders:
            if contender.name in unusable:
                continue
            try:
                calls = checked_calls(contender, inputs)
            except Exception as error:
                if not contender.is_peer:
                    raise
                row.failures[contender.name] = f"{type(error).__name__}: {error!s:.120}"
                if contender.name not in has_worked and not isinstance(error, WrongResultError):
                    unusable.add(contender.name)  # Such as a build that fails each time.
                continue
            if calls:
                has_worked.add(contender.name)
                checked[contender] = calls
        # Taking turns spreads a machine's slow spells over all the contenders.
        turns = [
            [measure(inputs, calls, seconds / _TURNS) for calls in checked.values()]
            for _ in range(_TURNS)
        ]
        for contender, times in zip(checked, zip(*turns, strict=True), strict=True):
            (row.peers if contender.is_peer else row.ours)[contender.name] = median(times)
        if device != HOST and workload.suite in ("classic", "ragged", "subset"):
            row.floor = memory_floor(inputs)
        if row.times or row.failures:
            rows.append(row)
    return rows
