"""Other libraries' private names, and the CUDA driver's numbers."""

import ast
import ctypes
import re

import numpy as np
import pytest
import torch
from support import ROOT, needs

from maskops.runtime import cuda_driver, internals

ENGINES = ("vllm", "sglang")  # tests/engines covers their names.


@pytest.mark.parametrize("name", [name for name in internals.NAMES if not name.startswith(ENGINES)])
def test_the_quick_private_names_are_in_use(name):
    if "_cuda_" in internals.NAMES[name][0] and not torch.cuda.is_available():
        pytest.skip("needs gpu")
    assert getattr(internals, name) == internals._find(internals.NAMES[name][0])


def test_a_private_name_that_has_gone_falls_back_to_the_public_one(monkeypatch):
    monkeypatch.setitem(internals.NAMES, "gone", ("torch:_C._no_such_name", "torch:jit.is_tracing"))
    assert internals.__getattr__("gone") is torch.jit.is_tracing
    del internals.gone


def test_numpys_address():
    for array in (np.zeros(9)[3:], np.zeros((4, 4))[::-1], np.ma.zeros(3)):
        assert internals.numpy_address(array) == array.ctypes.data


def test_no_other_module_uses_a_private_name():
    allowed = {"_fields", "_replace", "_asdict", "_make", "_field_defaults"}  # Of named tuples.
    found = []
    for path in [*(ROOT / "maskops").rglob("*.py"), *(ROOT / "backends").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            else:
                continue
            found += [(path.name, n) for n in set(names) - allowed if re.match("_[^_]", n)]
    assert {name for name, _ in found} <= {"internals.py"}, found


@needs("numba_cuda")  # It brings cuda-bindings.
def test_the_drivers_numbers_are_those_of_cuda_bindings():
    from cuda.bindings import driver

    known = {name: value for name, value in vars(driver).items() if name.startswith("CU_")}
    for enum in vars(driver).values():
        known |= getattr(enum, "__members__", {})
    assert {number.name: known[f"CU_{number.name}"] for number in cuda_driver.Cu} == {
        number.name: number for number in cuda_driver.Cu
    }
    attribute = driver.CUlaunchAttribute()
    attribute.id = cuda_driver._START_EARLY.id
    attribute.value.programmaticStreamSerializationAllowed = 1
    size = ctypes.sizeof(cuda_driver.LaunchAttribute)
    assert ctypes.string_at(attribute.getPtr(), size) == bytes(cuda_driver._START_EARLY)
