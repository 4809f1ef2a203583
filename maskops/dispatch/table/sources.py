"""Decides which table speaks for a call: the user's tuned one, or the shipped one."""

from __future__ import annotations

import os
import platform
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from maskops.arrays.library import HOST, Device, Layout, Library
from maskops.dispatch.caches import forget_plans
from maskops.dispatch.table.format import MEASURED_VOCAB, Cell, Section, TableError, read_table
from maskops.runtime.process import setup_lock, warn_once

TABLE_VARIABLE = "MASKOPS_TABLE"
SHIPPED_TABLE = Path(__file__).with_name("shipped_table.json")


class Source(NamedTuple):
    path: Path
    section: Section

    def __str__(self) -> str:
        return f"{self.path}, measured on {self.section.hardware}"


class Found(NamedTuple):
    source: Source
    cell: Cell


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "maskops")


def named_table() -> str:
    return os.environ.get(TABLE_VARIABLE, "").strip()


def user_table_path() -> Path:
    return Path(os.path.expanduser(named_table() or cache_folder() / "table.json"))


def hardware_name(library: Library, device: Device) -> str:
    if device != HOST:
        return library.device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1].strip() if model else platform.processor() or platform.machine()


def sources_for(library: Library, device: Device) -> list[Source]:
    """The tuned section, if there is one, and then the shipped one."""
    return _sources_for(library, device, named_table())


def find_cell(operation: str, logits: Layout, logit_count: float, masked: str) -> Found | None:
    """Other vocabularies map to the batch with the same amount of work."""
    batch, best = logit_count / MEASURED_VOCAB, None
    for source in sources_for(logits.library, logits.device):
        cell = source.section.nearest(operation, logits.itemsize, batch, masked)
        if cell and (best is None or cell.distance(batch) < best.cell.distance(batch)):
            best = Found(source, cell)
            batches = [c.batch for c in source.section.cells if c.operation == operation]
            if min(batches) <= batch <= max(batches):
                break  # Only outside the tuned batches may a nearer shipped cell take over.
    return best


def forget_tables() -> None:
    """Makes later calls in this process read the files again."""
    with setup_lock:
        _sources_for.cache_clear()
        forget_plans()


@lru_cache(maxsize=64)
def _sources_for(library: Library, device: Device, named_path: str) -> list[Source]:
    path, sources = user_table_path(), []
    if named_path or os.path.exists(path):
        try:
            if section := _tuned_section(path, device.kind, hardware_name(library, device)):
                sources.append(Source(path, section))
        except TableError as error:
            advice = "The shipped table is used instead; `maskops tune` writes a new one."
            warn_once(str(error), f"{error}. {advice}")
    kind = "cuda" if device.kind == "hip" else device.kind
    return sources + [Source(SHIPPED_TABLE, s) for s in _shipped() if s.kind == kind][:1]


def _tuned_section(path: Path, kind: str, hardware: str) -> Section | None:
    sections = {section.hardware: section for section in read_table(path) if section.kind == kind}
    if sections and hardware not in sections:
        raise TableError(f"the table {path} was tuned on {', '.join(sections)}, not {hardware}")
    return sections.get(hardware)


@cache
def _shipped() -> list[Section]:
    return read_table(SHIPPED_TABLE)
