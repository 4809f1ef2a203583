"""What a call would run, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from maskops.arrays.library import Array
from maskops.arrays.lookup import is_dispatched_tensor, library_of
from maskops.contract.backend import OperationName, Tile
from maskops.contract.options import Options
from maskops.contract.sampling import features_of
from maskops.dispatch import registry
from maskops.dispatch.operations import OPERATIONS
from maskops.dispatch.plans import resolve
from maskops.dispatch.selector import refusal
from maskops.dispatch.table.format import Cell
from maskops.ops.sharding import local_call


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


def explain(
    logits: Array, bitmask: Array | None, *, operation: OperationName = "mask", **options: Any
) -> Explanation:
    """Says which backend the same call would run, and why not the others. Writes nothing.

    `operation="choose"` explains `masked_argmax` and `masked_sample`.
    """
    if operation not in OPERATIONS:
        raise ValueError(f"operation is {operation!r}; expected one of {', '.join(OPERATIONS)}")
    given = Options(**options)
    if is_dispatched_tensor(logits):
        logits, bitmask, given = local_call(logits, bitmask, given)
    library = library_of(logits, "logits")
    if not library.is_mutable:
        return Explanation(library.name, (), "its own array operations", None, None, {})
    features = frozenset() if operation == "mask" else features_of()
    plan, _ = resolve(OPERATIONS[operation], logits, bitmask, given, features)
    source, cell = plan.found or (None, None)
    times = {rank.backend: rank.microseconds for rank in cell.ranking} if cell else {}

    def standing(name: str) -> str:
        return f"{times[name]:g} us in this cell" if name in times else "not in the table's cell"

    others = {}
    for entry in registry.entries():
        if entry.name != plan.backend:
            refused = refusal(entry, plan.spec)
            passed_over = "not asked for" if plan.request else "ranked lower"
            reason = refused.reason if refused else f"{passed_over}, {standing(entry.name)}"
            others[entry.name] = plan.failures.get(entry.name, reason)
    if plan.request:
        why = f"named by {plan.request.source}={plan.request.name!r}"
    else:
        why = f"the best ranked that can run this call, {standing(plan.backend)}"
    return Explanation(plan.backend, plan.tile, why, str(source) if source else None, cell, others)
