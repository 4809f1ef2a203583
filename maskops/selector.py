"""Picks the backend and tile for a checked call, and prepares it."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from maskops import registry, state
from maskops.backend import BackendError, Operation, Tile
from maskops.probe import probe
from maskops.registry import Entry
from maskops.spec import Spec
from maskops.table import MEASURED_VOCAB, Cell
from maskops.tables_in_use import source_for

BACKEND_VARIABLE = "MASKOPS_BACKEND"

_verdicts: dict[Hashable, str | None] = {}
"""For each backend, operation and kind of array that was tried: what went wrong, if anything."""


class Request(NamedTuple):
    """The backend that the user asked for, and how."""

    name: str
    source: str


class Choice(NamedTuple):
    name: str
    tile: Tile
    launch: Callable[..., Any]


class Refusal(NamedTuple):
    reason: str
    is_broken: bool = False


def requested(backend: object) -> Request | None:
    """None leaves the choice to the table."""
    source = "backend"
    if backend is None:
        backend, source = os.environ.get(BACKEND_VARIABLE, "").strip() or "auto", BACKEND_VARIABLE
    name = registry.canonical(backend, source)
    return None if name == "auto" else Request(name, source)


def table_cell(operation: Operation, spec: Spec, size_class: int, masked: str) -> Cell | None:
    """`size_class` is the bit length of three times the logit count. That maps other vocabularies
    fairly, and puts the usual sizes in the middle of a class instead of on its edge."""
    source = source_for(spec.logits.library, spec.logits.device)
    batch = 2 ** (size_class - 0.5) / 3 / MEASURED_VOCAB
    return source and source.section.nearest(operation, spec.logits.itemsize, batch, masked)


def select(operation: Operation, spec: Spec, cell: Cell | None, request: Request | None) -> Choice:
    """The first candidate that works. Nothing here touches the user's arrays."""
    tiles = {rank.backend: rank.tile for rank in cell.ranking} if cell else {}
    reasons = []
    for entry in registry.named(*request) if request else _ranked(tiles):
        outcome = attempt(entry, operation, spec, tiles.get(entry.name))
        if isinstance(outcome, Choice):
            return outcome
        reasons.append(f"{entry.name}: {outcome.reason}")
        if outcome.is_broken and not request:
            state.warn_once(entry, f"passing over the backend {reasons[-1]}")
    subject = f"{request.source}={request.name!r} cannot" if request else "no backend can"
    raise BackendError(f"{subject} run this call. " + "\n".join(reasons))


def _ranked(names: Iterable[str]) -> Iterator[Entry]:
    names = list(names)
    yield from filter(None, map(registry.find, names))
    yield from (entry for entry in registry.entries() if entry.name not in names)


def refusal(entry: Entry, operation: Operation, spec: Spec) -> Refusal | None:
    """What is known to stand in a backend's way, without compiling anything."""
    if entry.missing:
        return Refusal(f"needs {', '.join(entry.missing)}; install with {entry.install_command}")
    try:
        reasons = list(entry.backend.unsupported(spec))
    except Exception as error:
        return Refusal(_breakage(entry, error), is_broken=True)
    if spec.logits.records_gradients and not entry.backend.records_gradients:
        reasons.append("does not record gradients, which these logits require")
    if reasons:
        return Refusal("; ".join(reasons))
    verdict = _verdicts.get(_subject(entry, operation, spec))
    return Refusal(verdict, is_broken=True) if verdict else None


def attempt(entry: Entry, operation: Operation, spec: Spec, tile: Tile | None) -> Choice | Refusal:
    refused = refusal(entry, operation, spec)
    if refused:
        return refused
    backend, logits, subject = entry.backend, spec.logits, _subject(entry, operation, spec)
    # Meta tensors have no values to check, and torch.func would wrap the scratch array too.
    can_try = logits.device.kind != "meta" and not logits.records_gradients
    is_untried = can_try and subject not in _verdicts
    if is_untried and logits.library.is_capturing(logits.device):
        raise RuntimeError(
            "maskops has to compile and check a kernel, which a CUDA graph capture does not allow; "
            "call maskops.warmup(logits, bitmask) before capturing"
        )
    try:
        tiles = backend.tiles(operation)
        tile = tile if tile in tiles else tiles[0]
        if is_untried:
            probe(backend, operation, tile, logits)
            _verdicts[subject] = None
        prepare = backend.prepare_mask if operation == "mask" else backend.prepare_choose
        return Choice(entry.name, tile, prepare(spec, tile))
    except Exception as error:
        # A full device or a warning turned into an error says nothing about the backend.
        if isinstance(error, (MemoryError, Warning)) or "out of memory" in str(error):
            raise
        reason = _verdicts[subject] = _breakage(entry, error)
        return Refusal(reason, is_broken=True)


def _subject(entry: Entry, operation: Operation, spec: Spec) -> Hashable:
    return entry, operation, spec.logits.library, spec.logits.device, spec.logits.dtype


def _breakage(entry: Entry, error: Exception) -> str:
    fix = f"; {entry.install_command} installs versions that work" if entry.install_command else ""
    return f"installed but broken ({type(error).__name__}: {error!s:.600}){fix}"
