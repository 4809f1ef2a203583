"""The path that every call takes: glance at the arguments, and find or build a cached plan."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from maskops import state
from maskops.arrays import GLANCE_BY_TYPE, library_of
from maskops.backend import Operation, Tile
from maskops.layout import HOST, Array, Device
from maskops.masked_count import sample_pays, sampled_column
from maskops.rows import (
    Index,
    IndexArgument,
    Selection,
    every_row,
    index_length,
    read_index,
    select_rows,
)
from maskops.selector import BACKEND_VARIABLE, Request, requested, select, table_cell
from maskops.spec import Spec, describe, most_distinct_rows, refuse_capture, whole_number
from maskops.state import plans
from maskops.table import UNKNOWN, Cell, masked_column
from maskops.tables_in_use import TABLE_VARIABLE

# os.environ.get costs a tenth of a whole call; the dictionary behind it costs nothing.
environment = os.environ._data  # type: ignore[attr-defined]
BACKEND_KEY = os.environ.encodekey(BACKEND_VARIABLE)
TABLE_KEY = os.environ.encodekey(TABLE_VARIABLE)


@dataclass(frozen=True, slots=True)
class Plan:
    spec: Spec
    backend: str
    tile: Tile
    launch: Callable[..., Any]
    cell: Cell | None
    request: Request | None
    most_rows: int | None
    """The logits overlap themselves past this many rows; None where nothing is written."""
    samples_bitmask: bool
    """A sample of the bitmask has to pick the plan that runs."""
    is_sampled: bool
    """A sample picked this plan, so the same shapes may get another next time."""


def resolve(
    operation: Operation,
    logits: Array,
    bitmask: Array,
    vocab_size: int | None,
    indices: IndexArgument,
    bitmask_indices: IndexArgument,
    vocab_offset: int,
    non_blocking: bool,
    masked_count: int | None,
    backend: str | None,
    sampled: str | None = None,
) -> tuple[Plan, Selection]:
    """Checks a call completely, without writing. One flat function, as it is the hot path."""
    try:
        logits_rows, width, logits_key = GLANCE_BY_TYPE[type(logits)](logits)
        bitmask_rows, _, bitmask_key = GLANCE_BY_TYPE[type(bitmask)](bitmask)
    except (KeyError, RuntimeError):
        describe(logits, bitmask)  # Learns the types, or says what is wrong with them.
        logits_rows, width, logits_key = library_of(logits).glance(logits)
        bitmask_rows, _, bitmask_key = library_of(bitmask).glance(bitmask)

    # 1.0 and True hash like 1, so they have to be refused before the look-up.
    if vocab_size is not None and (type(vocab_size) is not int or vocab_size < 1):
        vocab_size = whole_number("vocab_size", vocab_size, 1)
    if type(vocab_offset) is not int:
        vocab_offset = whole_number("vocab_offset", vocab_offset, 0)
    masked = sampled
    if masked_count is not None:
        masked = masked_column(whole_number("masked_count", masked_count, 0), width)
    if backend is not None and type(backend) is not str:
        requested(backend)

    has_indices = indices is not None or bitmask_indices is not None
    busy_rows = logits_rows
    places: tuple[Device | None, Device | None] = (None, None)
    if has_indices:
        rows = read_index("indices", indices)
        mask_rows = read_index("bitmask_indices", bitmask_indices)
        places = _place(rows), _place(mask_rows)
        if rows is not None and operation == "mask":
            busy_rows = index_length(rows)
    size_class = (3 * busy_rows * width).bit_length()

    key = (
        operation, logits_key, bitmask_key, vocab_size, vocab_offset, places, non_blocking,
        size_class, masked, sampled, backend,
        environment.get(BACKEND_KEY), environment.get(TABLE_KEY),
    )  # fmt: skip
    plan = plans.get(key)
    if plan is None:
        vocab_offset = whole_number("vocab_offset", vocab_offset, 0)
        spec = describe(logits, bitmask, vocab_size, vocab_offset, *places, bool(non_blocking))
        with state.lock:
            plan = _build(operation, spec, size_class, masked, bool(sampled), requested(backend))
            state.remember(plans, key, plan)

    if plan.most_rows is not None and logits_rows > plan.most_rows:
        raise ValueError(
            f"logits overlaps itself (shape {tuple(logits.shape)}, byte strides "
            f"{plan.spec.logits.row_stride} and {plan.spec.logits.column_stride}); "
            "expected each element to have memory of its own"
        )
    if has_indices:
        if HOST in places and plan.spec.logits.device != HOST:
            refuse_capture(plan.spec)  # Here, because an empty list never reaches a backend.
        return plan, select_rows(rows, mask_rows, logits_rows, bitmask_rows)
    if plan.samples_bitmask:
        return resolve(
            operation, logits, bitmask, vocab_size, None, None, vocab_offset, non_blocking, None,
            backend, sampled_column(bitmask),
        )  # fmt: skip
    return plan, every_row(logits_rows, bitmask_rows)


def _place(index: Index) -> Device | None:
    if index is None:
        return None
    return HOST if isinstance(index, list) else index.layout.device


def _build(
    operation: Operation,
    spec: Spec,
    size_class: int,
    masked: str | None,
    is_sampled: bool,
    request: Request | None,
) -> Plan:
    writes = operation == "mask"
    if writes and not spec.logits.writable:
        raise ValueError("logits is read-only; expected a writable array")
    if not writes:
        spec = replace(spec, logits=spec.logits._replace(records_gradients=False))
    cell = table_cell(operation, spec, size_class, masked or UNKNOWN)
    choice = select(operation, spec, cell, request)
    samples = writes and not (masked or request) and sample_pays(spec, size_class, choice.name)
    most_rows = most_distinct_rows(spec.logits) if writes else None
    return Plan(spec, *choice, cell, request, most_rows, samples, is_sampled)
