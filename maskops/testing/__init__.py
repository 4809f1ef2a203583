"""The conformance suite that every backend passes. It needs the `testing` extra."""

import pytest

pytest.register_assert_rewrite(
    "maskops.testing.cases", "maskops.testing.choosing", "maskops.testing.masking"
)

from maskops.testing.choosing import ChoosingTests  # noqa: E402
from maskops.testing.masking import MaskingTests  # noqa: E402


class ConformanceSuite(MaskingTests, ChoosingTests):
    """Subclass it as `Test...` in a pytest module, and set `backend`.

    Set `library` and `device` too, unless the backend takes NumPy arrays.
    """


__all__ = ["ConformanceSuite"]
