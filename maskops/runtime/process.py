"""The lock around imports and compiles, bounded caches, one-time warnings, and forks."""

from __future__ import annotations

# These two take locks of their own before a fork. Imported first, they do so after we have
# waited for ours, and cannot block the thread that we wait for.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

CACHE_SIZE = 4096

setup_lock = threading.RLock()
"""Held while importing a library or a backend, compiling, or building a plan."""

has_forked = False
_warned: set[Hashable] = set()


def remember(cache: dict[Hashable, Any], key: Hashable, value: object) -> None:
    """Empties a full cache. That needs no lock, and entries are cheap to make again."""
    if len(cache) >= CACHE_SIZE:
        cache.clear()
    cache[key] = value


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"maskops: {message}", RuntimeWarning, stacklevel=2)


def after_fork(reset: Callable[[], None]) -> None:
    if os.name == "posix":
        os.register_at_fork(after_in_child=reset)


def _enter_child() -> None:
    global has_forked
    has_forked = True
    setup_lock.release()


if os.name == "posix":
    # A fork waits for another thread's first call. Otherwise the child would inherit the locks
    # of a half-done import or compile, with no thread to release them.
    os.register_at_fork(
        before=setup_lock.acquire, after_in_parent=setup_lock.release, after_in_child=_enter_child
    )
