"""The process-wide caches, the lock that guards cold work, and one-time warnings."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maskops.plans import Plan

CACHE_SIZE = 1024

plans: dict[Hashable, Plan] = {}
"""By layouts and options, with no exact row count, so that a changing batch shares them."""

repeats: dict[Hashable, Any] = {}
"""By exact tensor signature. Even finding a plan costs half a launch; a repeat skips that."""

lock = threading.RLock()
has_forked = False
_warned: set[Hashable] = set()


def remember(cache: dict[Hashable, Any], key: Hashable, value: object) -> None:
    """Starts afresh when full. That needs no lock, and entries are cheap to make again."""
    if len(cache) >= CACHE_SIZE:
        cache.clear()
    cache[key] = value


def forget_plans() -> None:
    with lock:
        plans.clear()
        repeats.clear()


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"maskops: {message}", RuntimeWarning, stacklevel=2)


def after_fork(reset: Callable[[], None]) -> None:
    if os.name == "posix":
        os.register_at_fork(after_in_child=reset)


def _enter_child() -> None:
    """The thread that held the lock may not exist here."""
    global lock, has_forked
    lock, has_forked = threading.RLock(), True


after_fork(_enter_child)
