"""Checks a call completely, and finds or builds the prepared kernel for it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maskops.arrays.library import Array, rows_and_width
from maskops.contract.backend import Tile
from maskops.contract.options import Options, whole_number
from maskops.contract.overlap import check_writable
from maskops.contract.selection import Selection, index_length, read_index, select_rows
from maskops.contract.settings import SettingsReader
from maskops.contract.spec import Spec, describe, refuse_capture
from maskops.dispatch.caches import plans
from maskops.dispatch.operations import Operation
from maskops.dispatch.selector import Request, requested, select
from maskops.dispatch.table.format import UNKNOWN, masked_column
from maskops.dispatch.table.sources import Found, find_cell, named_table
from maskops.runtime.process import remember, setup_lock


@dataclass(frozen=True, slots=True)
class Plan:
    spec: Spec
    backend: str
    tile: Tile
    launch: Callable[..., Any]
    read_settings: SettingsReader
    found: Found | None
    request: Request | None
    failures: dict[str, str]
    """The backends that were ranked ahead but failed, and how."""
    attempts: int
    retry_at: float
    """When those get another try: at the next call, and then ever more rarely."""


def checked_call(
    logits: Array, bitmask: Array | None, options: Options, sampling: frozenset[str] = frozenset()
) -> tuple[Spec, Selection]:
    """The checks that need no backend."""
    rows = read_index("indices", options.indices)
    mask_rows = read_index("bitmask_indices", options.bitmask_indices)
    spec = describe(logits, bitmask, Options(options[0], rows, mask_rows, *options[3:]), sampling)
    logits_rows = rows_and_width(logits)[0]
    if bitmask is None:
        return spec, Selection(0, logits_rows, 0)
    return spec, select_rows(rows, mask_rows, logits_rows, rows_and_width(bitmask)[0])


def resolve(
    operation: Operation,
    logits: Array,
    bitmask: Array | None,
    options: Options,
    sampling: frozenset[str] = frozenset(),
) -> tuple[Plan, Selection]:
    """Writes nothing."""
    spec, selection = checked_call(logits, bitmask, options, sampling)
    for name, array, layout in (
        ("logits", logits, spec.logits),
        ("bitmask", bitmask, spec.bitmask),
    ):
        if array is not None and 0 not in array.shape and layout.library.lacks_memory(array):
            raise ValueError(f"{name} has no memory behind it; expected an ordinary tensor")
    if operation.writes:
        check_writable(spec, logits, bitmask)
    if set(spec.host_inputs) - {"bitmask"}:
        refuse_capture(spec)  # Here, because an empty list never reaches a backend.

    masked = UNKNOWN
    if options.masked_count is not None:
        count = whole_number("masked_count", options.masked_count, 0)
        masked = masked_column(count, spec.logits.width)
    rows = selection.logits_rows
    if operation.writes and options.indices is not None:
        rows = index_length(options.indices)
    return plan_for(operation, spec, rows, masked, requested(options.backend)), selection


def plan_for(
    operation: Operation, spec: Spec, rows: int, masked: str, request: Request | None
) -> Plan:
    # The factor puts the usual vocabularies in the middle of a class instead of on its edge.
    size_class = (3 * rows * spec.logits.width).bit_length()
    key = operation.name, spec, size_class, masked, request, named_table()
    plan: Plan | None = plans.get(key)
    if plan is not None and not (plan.failures and time.monotonic() >= plan.retry_at):
        return plan
    if plan is not None and spec.logits.library.is_capturing(spec.logits.device):
        return plan
    with setup_lock:
        found = find_cell(operation.name, spec.logits, 2 ** (size_class - 0.5) / 3, masked)
        choice, failures = select(operation, spec, found.cell if found else None, request)
        attempts = plan.attempts + 1 if plan else 1
        retry_at = time.monotonic() + 4 ** (attempts - 1) - 1 if failures else math.inf
        reader = SettingsReader(spec.logits)
        plan = Plan(spec, *choice, reader, found, request, failures, attempts, retry_at)
        remember(plans, key, plan)
    return plan
