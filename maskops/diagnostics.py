"""What can run here, what a call would run, and why."""

from __future__ import annotations

from dataclasses import dataclass

from maskops import registry, state
from maskops.arrays import is_dispatched_tensor, is_installed, library_named
from maskops.backend import OPERATIONS, Operation, Tile
from maskops.layout import HOST, Array, Device, Layout, Library
from maskops.plans import Plan, resolve
from maskops.rows import IndexArgument
from maskops.selector import Choice, attempt, refusal
from maskops.spec import Spec
from maskops.table import Cell
from maskops.tables_in_use import source_for


@dataclass(frozen=True)
class Explanation:
    backend: str
    """The name of the backend that would run."""
    tile: Tile
    why: str
    table: str | None
    cell: Cell | None
    others: dict[str, str]
    """Why each other backend would not."""

    def __str__(self) -> str:
        tile = f", tile {self.tile}" if self.tile else ""
        lines = [f"backend: {self.backend}{tile} ({self.why})"]
        if self.cell:
            lines += [f"table: {self.table}", f"cell: {self.cell}"]
        lines += [f"not {name}: {reason}" for name, reason in self.others.items()]
        return "\n".join(lines)

    __repr__ = __str__


def planned(
    operation: Operation,
    logits: Array,
    bitmask: Array,
    *,
    vocab_size: int | None = None,
    indices: IndexArgument = None,
    bitmask_indices: IndexArgument = None,
    vocab_offset: int = 0,
    non_blocking: bool = False,
    masked_count: int | None = None,
    backend: str | None = None,
) -> Plan:
    options = (
        vocab_size,
        indices,
        bitmask_indices,
        vocab_offset,
        non_blocking,
        masked_count,
        backend,
    )
    if is_dispatched_tensor(logits):
        from maskops.sharding import local_call

        logits, bitmask, options = local_call(logits, bitmask, options)
    return resolve(operation, logits, bitmask, *options)[0]


def explain(
    logits: Array, bitmask: Array, *, operation: Operation = "mask", **options: Array
) -> Explanation:
    """Says which backend the same call would run, and why not the others. Writes nothing.

    `operation="choose"` explains `masked_argmax` and `masked_sample`.
    """
    if operation not in OPERATIONS:
        raise ValueError(f"operation is {operation!r}; expected one of {', '.join(OPERATIONS)}")
    plan = planned(operation, logits, bitmask, **options)
    times = {rank.backend: rank.microseconds for rank in plan.cell.ranking} if plan.cell else {}

    def standing(name: str) -> str:
        return f"{times[name]:g} us in this cell" if name in times else "not in the table's cell"

    others = {}
    for entry in registry.entries():
        if entry.name != plan.backend:
            refused = refusal(entry, operation, plan.spec)
            passed_over = "not asked for" if plan.request else "ranked lower"
            others[entry.name] = (
                refused.reason if refused else f"{passed_over}, {standing(entry.name)}"
            )
    if plan.request:
        why = f"named by {plan.request.source}={plan.request.name!r}"
    else:
        why = f"the best ranked that can run this call, {standing(plan.backend)}"
    source = source_for(plan.spec.logits.library, plan.spec.logits.device)
    return Explanation(plan.backend, plan.tile, why, source and str(source), plan.cell, others)


def devices() -> dict[Device, Library]:
    """The host and the current GPU, each with a library that can make arrays there."""
    found: dict[Device, Library] = {HOST: library_named("numpy")}
    for name in ("cupy", "torch"):
        if is_installed(name):
            try:
                library = library_named(name)
            except Exception as error:
                state.warn_once(name, f"{name} is installed but does not import: {error}")
                continue
            if name == "torch":
                found[HOST] = library
            if gpu := library.current_gpu():
                found = {HOST: found[HOST], gpu: library}
    return found


def backend_problems(library: Library, device: Device) -> dict[str, str | None]:
    """For each backend, why it cannot mask float32 on this device; None after a right answer."""
    logits = Layout(library, device, "float32", 4, 32, 128, 4)
    spec = Spec(logits, Layout(library, device, "int32", 4, 1, 4, 4), 32)
    with state.lock:
        outcomes = {entry.name: attempt(entry, "mask", spec, None) for entry in registry.entries()}
    return {
        name: None if isinstance(outcome, Choice) else outcome.reason
        for name, outcome in outcomes.items()
    }


def available_backends() -> list[str]:
    """The backends that give a right answer on the host or the current GPU. This starts CUDA."""
    problems = [backend_problems(lib, device) for device, lib in devices().items()]
    return [name for name in problems[0] if any(found[name] is None for found in problems)]
