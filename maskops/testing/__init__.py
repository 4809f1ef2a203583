"""The conformance suite that every backend passes. It needs the `testing` extra."""

import pytest

pytest.register_assert_rewrite(
    *(f"maskops.testing.{name}" for name in ("cases", "choosing", "draws", "filters", "masking"))
)

from maskops.testing.choosing import ChoosingTests  # noqa: E402
from maskops.testing.draws import DrawTests  # noqa: E402
from maskops.testing.filters import FilterTests  # noqa: E402
from maskops.testing.masking import MaskingTests  # noqa: E402


class ConformanceSuite(MaskingTests, ChoosingTests, FilterTests, DrawTests):
    """Subclass it as `Test...` in a pytest module, and set `backend`.

    Set `library` and `device` too, unless the backend takes NumPy arrays.
    """


__all__ = ["ConformanceSuite"]
