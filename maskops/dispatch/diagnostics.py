"""Which devices and backends work here."""

from __future__ import annotations

from collections.abc import Collection

from maskops.arrays.library import HOST, Device, Layout, Library
from maskops.arrays.lookup import is_installed, library_named
from maskops.contract.spec import Spec
from maskops.dispatch import registry
from maskops.dispatch.operations import MASK
from maskops.dispatch.selector import Choice, attempt
from maskops.runtime.process import setup_lock, warn_once


def devices() -> dict[Device, Library]:
    """The host and the current GPU, each with a library that can make arrays there."""
    found: dict[Device, Library] = {HOST: library_named("numpy")}
    for name in ("cupy", "torch"):
        if is_installed(name):
            try:
                library = library_named(name)
            except Exception as error:
                warn_once(name, f"{name} is installed but does not import: {error}")
                continue
            if name == "torch":
                found[HOST] = library
            if gpu := library.current_gpu():
                found = {HOST: found[HOST], gpu: library}
    return found


def backend_problems(
    library: Library, device: Device, only: Collection[str] | None = None
) -> dict[str, str | None]:
    """For each backend, why it cannot mask float32 on this device; None after a right answer."""
    logits = Layout(library, device, "float32", 4, 32, 128, 4)
    spec = Spec(logits, Layout(library, device, "int32", 4, 1, 4, 4), 32)
    with setup_lock:
        outcomes = {
            entry.name: attempt(entry, MASK, spec, None)
            for entry in registry.entries()
            if only is None or entry.name in only
        }
    return {
        name: None if isinstance(outcome, Choice) else outcome.reason
        for name, outcome in outcomes.items()
    }


def available_backends() -> list[str]:
    """The backends that give a right answer on the host or the current GPU. This starts CUDA."""
    problems = [backend_problems(lib, device) for device, lib in devices().items()]
    return [name for name in problems[0] if any(found[name] is None for found in problems)]
