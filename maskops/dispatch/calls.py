"""The warm path: a call with the shapes and options of an earlier one skips every check but those
of what can still differ, which are addresses and index values."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from maskops.arrays.library import HOST, Array
from maskops.arrays.lookup import (
    PAIR_SIGNATURE_BY_TYPE,
    SIGNATURE_BY_TYPE,
    is_dispatched_tensor,
    library_of,
)
from maskops.contract.options import IndexArgument, Options
from maskops.contract.overlap import overlapping_gaps
from maskops.contract.results import nothing_sampled, only_row
from maskops.contract.selection import DeviceIndex, Selection, read_index, select_rows
from maskops.contract.spec import refuse_capture
from maskops.dispatch.caches import calls
from maskops.dispatch.operations import CHOOSE, MASK
from maskops.dispatch.plans import Plan, resolve
from maskops.dispatch.selector import BACKEND_VARIABLE
from maskops.dispatch.table.sources import TABLE_VARIABLE
from maskops.runtime.internals import variable_reader
from maskops.runtime.process import remember

_backend_variable, _table_variable = map(variable_reader, (BACKEND_VARIABLE, TABLE_VARIABLE))
_NO_OFFSET = 0
_SEQUENCES = frozenset({list, tuple, range})

# A named tuple's own constructor is Python code, and takes three times as long.
_new_selection, _new_index = partial(tuple.__new__, Selection), partial(tuple.__new__, DeviceIndex)

NOT_RUN = object()


class _Call(NamedTuple):
    """What a plan's launch needs for arguments of one signature."""

    launch: Callable[..., Any]
    selection: Selection | None
    """None where it depends on the indices' values."""
    select: Callable[[Any, Any], Selection]
    logits_address: Callable[[Array], int]
    bitmask_address: Callable[[Array], int]
    least_gap: int
    most_gap: int
    reuses_addresses: bool
    mark_written: Callable[[tuple[Array]], None] | None
    plan: Plan


def run_call(
    features: frozenset[str] | None, settings: tuple[Any, ...], logits: Array,
    bitmask: Array | None, vocab_size: int | None, indices: IndexArgument,
    bitmask_indices: IndexArgument, vocab_offset: int, non_blocking: bool,
    masked_count: int | None, backend: str | None,
) -> Any:  # fmt: skip
    """Masks or, given sampling features and a `SettingsReader`'s arguments, samples.

    The last arguments are the fields of `Options`, as the record would cost a tenth of the call.
    Gives `NOT_RUN` where no kernel may use the logits' address: they are traced, wrapped or
    immutable.
    """
    try:
        key: tuple[Hashable, ...] = (
            PAIR_SIGNATURE_BY_TYPE[type(logits)](logits, bitmask),
            features, non_blocking, backend, _backend_variable(), _table_variable(),
        )  # fmt: skip
        if vocab_size is not None or masked_count is not None or vocab_offset is not _NO_OFFSET:
            numbers = vocab_size, vocab_offset, masked_count
            key += (*numbers, *map(type, numbers))  # 1.0 and True hash like 1.
        if indices is not None or bitmask_indices is not None:
            key += (
                indices is None or _index_signature(indices),
                bitmask_indices is None or _index_signature(bitmask_indices),
            )
        call = calls.get(key)
    except (AttributeError, KeyError, RuntimeError, TypeError):
        call, key = None, (None,)  # A new type, or bad input that `resolve` will name.

    start = mask_start = 0
    if call is not None:
        launch, selection, select, address, mask_address, least, most, reuses, mark, plan = call
        start, mask_start = address(logits), mask_address(bitmask)
    if not (start and mask_start) or least < mask_start - start < most:
        options = Options(
            vocab_size, indices, bitmask_indices, vocab_offset, non_blocking, masked_count, backend
        )
        call, selection = _checked_call(key, features, logits, bitmask, options)
        if call is None:
            return NOT_RUN
        launch, reuses, mark, plan = call.launch, False, call.mark_written, call.plan
    elif selection is None:
        selection = select(indices, bitmask_indices)

    if features is None:
        if selection[0]:
            if reuses:
                launch(logits, bitmask, selection, start, mask_start)
            else:
                launch(logits, bitmask, selection)
            if mark:
                mark((logits,))
        return None
    sampling = plan.read_settings(selection[1], *settings)
    if selection[1] and plan.spec.columns:
        result = launch(logits, bitmask, selection, sampling)
    else:
        result = nothing_sampled(plan.spec.logits, selection[1], sampling.logprobs)
    return result if logits.ndim == 2 else only_row(result)


def _checked_call(
    key: tuple[Hashable, ...], features: frozenset[str] | None, logits: Array,
    bitmask: Array | None, options: Options,
) -> tuple[_Call | None, Any]:  # fmt: skip
    """The cold path. It also gives this call's selection."""
    if is_dispatched_tensor(logits):
        return None, None
    library = library_of(logits, "logits")
    if not library.is_mutable or library.is_traced(logits):
        return None, None
    operation = CHOOSE if features else MASK
    plan, selection = resolve(operation, logits, bitmask, options, features or frozenset())
    spec, layout = plan.spec, plan.spec.logits
    launch = plan.launch if spec.columns else lambda *arguments: None
    call = _Call(
        launch,
        None if spec.has_indices else selection,
        _selector(plan, selection),
        library.address,
        id if bitmask is None else spec.bitmask.library.address,
        *(overlapping_gaps(spec, *selection[1:3]) if operation.writes else (0, 0)),
        getattr(launch, "reuses_addresses", False),
        None if layout.records_gradients else library.mark_written,
        plan,
    )
    # A tensor's signature omits lazy negation, which needs strided columns, and the meta device.
    is_told_apart = layout.column_stride == layout.itemsize and layout.device.kind != "meta"
    if key[0] is not None and is_told_apart and not plan.failures:
        remember(calls, key, tuple(call))  # A plain tuple unpacks sooner.
    return call, selection


def _index_signature(index: Array) -> Hashable:
    kind = type(index)
    if kind in _SEQUENCES:
        return (len(index),)
    if index.itemsize < 4:
        raise TypeError  # Such an array is converted at each call.
    return SIGNATURE_BY_TYPE[kind](index)


def _selector(plan: Plan, first: Selection) -> Callable[[Any, Any], Selection]:
    """Gives the selection for other indices with the signatures of the `first` one's."""
    spec, counts = plan.spec, first[:3]
    if HOST not in (spec.indices, spec.bitmask_indices):
        rows_layout, masks_layout = (index and index[1] for index in first[3:])
        entries, logits_rows, bitmask_rows = counts
        return lambda rows, masks: _new_selection(
            (
                entries,
                logits_rows,
                bitmask_rows,
                rows_layout and _new_index((rows, rows_layout)),
                masks_layout and _new_index((masks, masks_layout)),
            )
        )
    may_be_captured = spec.logits.device != HOST

    def select(rows: IndexArgument, masks: IndexArgument) -> Selection:
        if may_be_captured:
            refuse_capture(spec)
        indices = read_index("indices", rows), read_index("bitmask_indices", masks)
        return select_rows(*indices, counts[1], counts[2])

    return select
