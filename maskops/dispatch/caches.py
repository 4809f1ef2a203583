"""The two caches that a call goes through."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from maskops.runtime.process import setup_lock

calls: dict[Hashable, Any] = {}
"""Each `Call`, by its arguments' exact shapes. Even finding a plan costs as much as a launch."""

plans: dict[Hashable, Any] = {}
"""Each `Plan`, by layouts and options with no exact row count, so a changing batch shares them."""


def forget_plans() -> None:
    with setup_lock:
        plans.clear()
        calls.clear()
