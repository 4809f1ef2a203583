"""A run's results as Markdown and as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from maskops.bench.contenders import AUTO, COMPILE_BASELINE, PEER_DEFAULT, VLLM
from maskops.bench.runner import Row
from maskops.bench.workloads import SUITE_CLOCKS

_CLOCKS = {
    "gpu": "GPU time",
    "call": "wall time per call, back to back",
    "finished": "from the call until an idle GPU has finished",
}


@dataclass
class Report:
    kind: str
    hardware: str
    versions: dict[str, str]
    masks: str
    rows: list[Row]

    def to_json(self) -> str:
        text = json.dumps(
            json.loads(json.dumps(asdict(self)), parse_float=lambda x: round(float(x), 2))
        )
        return text.replace(' {"workload"', '\n{"workload"') + "\n"

    def to_markdown(self) -> str:
        packages = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        lines = [f"{self.hardware}; {packages}; real masks from {self.masks}."]
        for suite in dict.fromkeys(row.workload.suite for row in self.rows):
            rows = [row for row in self.rows if row.workload.suite == suite]
            clock = "wall time" if self.kind == "cpu" else _CLOCKS[SUITE_CLOCKS[suite]]
            lines += ["", f"### {suite}: µs, {clock}", "", *_times_table(rows)]
        if summary := list(self._summary()):
            lines += ["", "### Speed-ups: their time over ours", ""]
            lines += _table(["cells", "ours", "against", "geometric mean", "worst"], summary, 3)
        elif not any(row.peers for row in self.rows):
            lines += ["", "No peer was timed. To compare, install xgrammar, llguidance or vLLM."]
        failures = {name: why for row in self.rows for name, why in row.failures.items()}
        lines += [f"\nNot timed where it failed: {name} ({why})" for name, why in failures.items()]
        return "\n".join(lines) + "\n"

    def _summary(self) -> Iterator[list[str]]:
        default = PEER_DEFAULT.get(self.kind, "")
        opponents: dict[str, Callable[[Row], float | None]] = {
            default: lambda row: row.peers.get(default),
            VLLM: lambda row: row.peers.get(VLLM),
            "fastest peer": lambda row: min(row.peers.values(), default=None),
        }
        for label, rows in self._groups().items():
            names = list(rows[0].ours) if rows[0].workload.suite in ("classic", "call") else [AUTO]
            for name in names:
                for opponent, time_of in opponents.items():
                    pairs = [(time_of(row), row.ours.get(name)) for row in rows]
                    ratios = [theirs / mine for theirs, mine in pairs if theirs and mine]
                    if ratios:
                        mean, worst = geometric_mean(ratios), min(ratios)
                        yield [label, name, opponent, f"{mean:.2f}", f"{worst:.2f}"]

    def _groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            workload = row.workload
            label = [workload.suite]
            if workload.suite not in ("classic", "call", "ragged", "subset", "sampler-hard"):
                label.append(workload.variant)
            if workload.suite == "choose":
                label.append("real" if workload.masked is None else "random")
            elif workload.suite in ("classic", "busy") and self.kind != "cpu":
                label.append("batch 64 and up" if workload.batch >= 64 else "batch below 64")
            groups.setdefault(", ".join(filter(None, label)), []).append(row)
        return groups


def _times_table(rows: list[Row]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row.times))
    baseline = next(
        (name for name in (COMPILE_BASELINE, "torch-compile", "cpu-numpy") if name in names), None
    )
    has_floor = any(row.floor for row in rows)
    has_variant = any(row.workload.variant for row in rows)
    body = []
    for row in rows:
        workload, times = row.workload, row.times
        cells = [workload.variant] * has_variant + [workload.dtype, str(workload.batch)]
        masked = "real" if workload.masked is None else str(workload.masked)
        cells.append("0" if workload.source == "none" else masked)
        for name in names:
            cell = f"{times[name]:.1f}" if name in times else ""
            if cell and baseline in times and name != baseline:
                cell += f" ({times[baseline] / times[name]:#.3g}x)".replace(".x", "x")
            cells.append(cell)
        if has_floor:
            cells.append(f"{row.floor / times[AUTO]:.0%}" if row.floor and AUTO in times else "")
        body.append(cells)
    head = (
        ["case"] * has_variant + ["dtype", "batch", "masked", *names] + ["floor / auto"] * has_floor
    )
    note = ["", f"In brackets, the speed-up over {baseline}."] if baseline else []
    return _table(head, body, 1 + has_variant) + note


def _table(head: Sequence[str], body: list[list[str]], text_columns: int) -> list[str]:
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * (w - 1) + ("-" if at < text_columns else ":") for at, w in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if at < text_columns else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(padded)} |"

    return [line(head), line(rule), *map(line, body)]
