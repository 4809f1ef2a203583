"""Picks the backend and tile for a checked call, and prepares it."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from maskops.contract.backend import BackendError, Tile
from maskops.contract.spec import Spec
from maskops.dispatch import registry
from maskops.dispatch.operations import Operation
from maskops.dispatch.probe import probe
from maskops.dispatch.registry import Entry
from maskops.dispatch.table.format import Cell
from maskops.runtime.process import warn_once

BACKEND_VARIABLE = "MASKOPS_BACKEND"

_probed: set[Hashable] = set()
"""Each backend, operation and kind of array that has given a right answer. Failures are not kept:
their cause may pass, or lie in one shape alone."""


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
    is_failure: bool = False
    """Whether the backend raised an error, as opposed to declining the call."""


def requested(backend: object) -> Request | None:
    """None leaves the choice to the table."""
    source = "backend"
    if backend is None:
        backend, source = os.environ.get(BACKEND_VARIABLE, "").strip() or "auto", BACKEND_VARIABLE
    name = registry.canonical(backend, source)
    return None if name == "auto" else Request(name, source)


def select(
    operation: Operation, spec: Spec, cell: Cell | None, request: Request | None
) -> tuple[Choice, dict[str, str]]:
    """The first candidate that works, and why any before it failed. It touches no user's array."""
    tiles = {rank.backend: rank.tile for rank in cell.ranking} if cell else {}
    refusals: dict[str, Refusal] = {}
    for entry in registry.named(*request) if request else _ranked(tiles):
        outcome = attempt(entry, operation, spec, tiles.get(entry.name))
        if isinstance(outcome, Choice):
            return outcome, {name: why for name, (why, failed) in refusals.items() if failed}
        refusals[entry.name] = outcome
        if outcome.is_failure and not request:
            warn_once(entry, f"passing over the backend {entry.name} for now: {outcome.reason}")
    subject = f"{request.source}={request.name!r} cannot" if request else "no backend can"
    reasons = [f"{name}: {refused.reason}" for name, refused in refusals.items()]
    raise BackendError(f"{subject} run this call. " + "\n".join(reasons))


def _ranked(names: Iterable[str]) -> Iterator[Entry]:
    names = list(names)
    yield from filter(None, map(registry.find, names))
    yield from (entry for entry in registry.entries() if entry.name not in names)


def refusal(entry: Entry, spec: Spec) -> Refusal | None:
    """What stands in a backend's way, without compiling anything."""
    if missing := entry.missing():
        return Refusal(f"needs {', '.join(missing)}; install with {entry.install_command}")
    try:
        backend = entry.backend()
        reasons = list(backend.unsupported(spec))
    except Exception as error:
        return _failure(entry, error)
    if spec.logits.records_gradients and not backend.records_gradients:
        reasons.append("does not record gradients, which these logits require")
    return Refusal("; ".join(reasons)) if reasons else None


def attempt(entry: Entry, operation: Operation, spec: Spec, tile: Tile | None) -> Choice | Refusal:
    refused = refusal(entry, spec)
    if refused:
        return refused
    backend, (library, device, dtype, *_) = entry.backend(), spec.logits
    subject = entry, operation.name, spec.sampling <= backend.fuses, library, device, dtype
    # Meta tensors have no values to check, and a call with gradients is not worth a compile.
    can_probe = device.kind != "meta" and not spec.logits.records_gradients
    needs_probe = can_probe and subject not in _probed
    if needs_probe and library.is_capturing(device):
        raise RuntimeError(
            "maskops has to compile and check a kernel, which a CUDA graph capture does not allow; "
            "call maskops.warmup(logits, bitmask) before capturing"
        )
    try:
        tiles = backend.tiles(operation.name)
        tile = tile if tile in tiles else tiles[0]
        with library.isolated(device):
            if needs_probe:
                probe(backend, operation, tile, spec)
                _probed.add(subject)
            return Choice(entry.name, tile, operation.prepare(backend, spec, tile))
    except Exception as error:
        # A full device or a warning turned into an error says nothing about the backend.
        if isinstance(error, (MemoryError, Warning)) or "out of memory" in str(error):
            raise
        return _failure(entry, error)


def _failure(entry: Entry, error: Exception) -> Refusal:
    reason = f"installed but failed ({type(error).__name__}: {error!s:.600})"
    if entry.install_command and isinstance(error, (ImportError, AttributeError)):
        reason += f"; {entry.install_command} installs versions that work"
    return Refusal(reason, is_failure=True)
