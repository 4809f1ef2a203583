"""Decides which table speaks for a device: the user's tuned one, or the shipped one."""

from __future__ import annotations

import os
import platform
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from maskops import state
from maskops.layout import HOST, Device, Library
from maskops.table import Section, TableError, read_table

TABLE_VARIABLE = "MASKOPS_TABLE"
SHIPPED_TABLE = Path(__file__).with_name("shipped_table.json")


class Source(NamedTuple):
    path: Path
    section: Section

    def __str__(self) -> str:
        return f"{self.path}, measured on {self.section.hardware}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "maskops")


def user_table_path() -> Path:
    named = os.environ.get(TABLE_VARIABLE, "").strip()
    return Path(os.path.expanduser(named)) if named else cache_folder() / "table.json"


def hardware_name(library: Library, device: Device) -> str:
    if device != HOST:
        return library.device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1].strip() if model else platform.processor() or platform.machine()


def source_for(library: Library, device: Device) -> Source | None:
    return _source_for(library, device, os.environ.get(TABLE_VARIABLE, "").strip())


def forget_tables() -> None:
    """Makes later calls in this process read the files again."""
    with state.lock:
        _source_for.cache_clear()
        state.forget_plans()


@lru_cache(maxsize=64)
def _source_for(library: Library, device: Device, named_path: str) -> Source | None:
    path = user_table_path()
    if named_path or os.path.exists(path):
        try:
            section = _tuned_section(path, device.kind, hardware_name(library, device))
        except TableError as error:
            advice = "The shipped table is used instead; `maskops tune` writes a new one."
            state.warn_once(str(error), f"{error}. {advice}")
        else:
            if section:
                return Source(path, section)
    kind = "cuda" if device.kind == "hip" else device.kind
    return next((Source(SHIPPED_TABLE, s) for s in _shipped() if s.kind == kind), None)


def _tuned_section(path: Path, kind: str, hardware: str) -> Section | None:
    sections = {section.hardware: section for section in read_table(path) if section.kind == kind}
    if sections and hardware not in sections:
        raise TableError(f"the table {path} was tuned on {', '.join(sections)}, not {hardware}")
    return sections.get(hardware)


@cache
def _shipped() -> list[Section]:
    return read_table(SHIPPED_TABLE)
