"""The selector's table: measured rankings for each device, and their file format."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from maskops.contract.backend import Tile

FORMAT = 1
MEASURED_VOCAB = 128_000
MASKED_COUNTS = {"few": 1, "half": 64_000, "most": 127_000}
UNKNOWN = "unknown"


class Rank(NamedTuple):
    backend: str
    tile: Tile
    microseconds: float


class Cell(NamedTuple):
    operation: str
    """Possibly one of a later release. Such a cell is kept, and never used."""
    itemsize: int
    batch: int
    masked: str
    ranking: tuple[Rank, ...]

    def distance(self, batch: float) -> float:
        return abs(math.log(self.batch / batch))

    def __str__(self) -> str:
        return (
            f"{self.operation}, {self.itemsize}-byte logits, batch {self.batch}, "
            f"masked count {self.masked}"
        )


class Section(NamedTuple):
    """The cells measured on one model of device."""

    kind: str
    hardware: str
    versions: dict[str, str]
    cells: tuple[Cell, ...]

    def nearest(self, operation: str, itemsize: int, batch: float, masked: str) -> Cell | None:
        return min(
            (c for c in self.cells if c.operation == operation and c.masked in (masked, UNKNOWN)),
            key=lambda cell: (
                abs(cell.itemsize - itemsize),
                cell.distance(batch),
                cell.masked != masked,
            ),
            default=None,
        )


class TableError(ValueError):
    """A table file that cannot be used."""


def masked_column(masked_count: int, width: int) -> str:
    """The borders lie about halfway between the measured counts, in log odds."""
    if masked_count * 350 < width:
        return "few"
    return "most" if masked_count * 12 > width * 11 else "half"


def read_table(path: Path) -> list[Section]:
    """All of the file's sections, or a `TableError` that names the file and the cause."""
    try:
        document = json.loads(path.read_bytes())
        version = _field(document, "format", int)
        if version != FORMAT:
            raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
        devices = _field(document, "devices", list)
        sections = [_section(device) for device in devices]
        if _field(document, "checksum", str) != _checksum(devices):
            raise ValueError("its values were edited after it was written (the checksum differs)")
    except (OSError, ValueError, RecursionError, OverflowError) as error:
        raise TableError(f"the table {path} cannot be used: {error}") from error
    return sections


def write_table(path: Path, sections: Iterable[Section]) -> None:
    """Readers see the old file or the new one, never a part."""
    devices = [
        section._asdict() | {"cells": [cell._asdict() for cell in section.cells]}
        for section in sections
    ]
    text = json.dumps({"format": FORMAT, "checksum": _checksum(devices), "devices": devices})
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with temporary.open("x", encoding="utf-8") as file:
            file.write(text.replace(' {"operation"', '\n{"operation"') + "\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _checksum(devices: list[Any]) -> str:
    """Covers the values alone, so that reformatting or new line endings do no harm."""
    values = json.loads(json.dumps(devices), parse_int=float)
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


def _field(record: Any, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f'"{name}" is missing')
    if not isinstance(record[name], kind):
        raise ValueError(f'"{name}" is {record[name]!r:.60}; expected type {kind.__name__}')
    return record[name]


def _section(record: Any) -> Section:
    return Section(
        _field(record, "kind", str),
        _field(record, "hardware", str),
        _field(record, "versions", dict),
        tuple(map(_cell, _field(record, "cells", list))),
    )


def _cell(record: Any) -> Cell:
    cell = Cell(
        _field(record, "operation", str),
        _field(record, "itemsize", int),
        _field(record, "batch", int),
        _field(record, "masked", str),
        tuple(map(_rank, _field(record, "ranking", list))),
    )
    if not 1 <= cell.batch < 2**62:
        raise ValueError(f"the cell ({cell}) has a batch below 1 or too large")
    return cell


def _rank(record: Any) -> Rank:
    match record:
        case [str(backend), list(tile), int(time) | float(time)]:
            return Rank(backend, tuple(tile), time)
    raise ValueError(f"a ranking holds {record!r:.60}; expected [backend, tile, microseconds]")
