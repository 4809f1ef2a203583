"""The process-wide plan cache, the lock that guards cold work, and one-time warnings."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskops.plans import Plan

plans: dict[Hashable, Plan] = {}
lock = threading.RLock()
_warned: set[Hashable] = set()


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"maskops: {message}", RuntimeWarning, stacklevel=2)


def after_fork(reset: Callable[[], None]) -> None:
    if os.name == "posix":
        os.register_at_fork(after_in_child=reset)


def _replace_lock() -> None:
    """The thread that held it may not exist in the child."""
    global lock
    lock = threading.RLock()


after_fork(_replace_lock)
