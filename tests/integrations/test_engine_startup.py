"""The plugins' start-up, with no engine installed. tests/engines runs them in real servers."""

import importlib.metadata
import logging

import pytest
import torch
from support import masked, random_bitmask, run_python

from maskops.integrations.engines.startup import Engine
from maskops.integrations.engines.step import Step

SOURCE = "class Sampler:\n    def sample(self, logits):\n        return logits.argmax()\n"
SITE = "sampler.py:Sampler.sample"


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").touch()
    (tmp_path / "toy/sampler.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.0")
    engine = Engine("toy", "", "1.0", {"mask": {}, "sample": {}})
    engine.call_sites["sample"][SITE] = engine.fingerprint(SITE)
    return engine


@pytest.mark.parametrize("value", ["", " "])
def test_a_plugin_that_is_off_imports_no_engine_and_no_kernel(value):
    code = """
        import sys
        from maskops.integrations.engines import sglang, vllm
        sglang.register(), vllm.register()
        print({"torch", "triton", "numba", "vllm", "sglang"} & set(sys.modules))
    """
    assert run_python(code, MASKOPS_ENGINE=value) == "set()"


def test_an_unknown_mode_names_the_modes_and_the_versions(engine, monkeypatch):
    monkeypatch.setenv("MASKOPS_ENGINE", "1")
    with pytest.raises(SystemExit, match=r"'1'; expected mask or sample.*works with toy 1\.0"):
        engine.mode()


@pytest.mark.parametrize(
    "change",
    [("logits)", "logits, top_a)"), ("logits.", "logits.neg()."), ("def sample", "def draw")],
)
def test_a_changed_call_site_stops_the_modes_that_use_it(engine, tmp_path, monkeypatch, change):
    monkeypatch.setenv("MASKOPS_ENGINE", "sample")
    (tmp_path / "toy/sampler.py").write_text(SOURCE.replace("\n", "  # A comment.\n\n"))
    assert engine.mode() == "sample"
    (tmp_path / "toy/sampler.py").write_text(SOURCE.replace(*change))
    with pytest.raises(SystemExit, match=rf"toy 1\.0, and toy 2\.0 differs in {SITE}"):
        engine.mode()
    monkeypatch.setenv("MASKOPS_ENGINE", "mask")
    assert engine.mode() == "mask"


def test_warming_up_logs_one_line(engine, caplog, monkeypatch):
    monkeypatch.setenv("MASKOPS_BACKEND", "cpu-numpy")
    with caplog.at_level(logging.INFO, "toy"):
        engine.warm_up("sample", 100, [torch.bfloat16, torch.float32], "cpu")
    assert [line.partition(": ")[2] for line in caplog.messages] == [
        "mode sample, backend cpu-numpy"
    ]


def test_a_held_mask_is_used_once_and_never_dropped():
    step, logits, bitmask = Step(), torch.arange(128.0).view(2, 64), random_bitmask(2, 64)
    bitmask[1] = 0
    expected = masked(logits, bitmask)
    step.hold(logits, bitmask)
    assert step.draw(logits, temperature=0).tolist() == [expected[0].argmax(), 0]
    assert step.draw(logits, temperature=0).tolist() == [63, 63]
    step.hold(logits, bitmask)
    with pytest.raises(RuntimeError, match="never applied"):
        step.hold(logits, bitmask)
    step.hold(logits, bitmask)
    step.apply_mask()
    assert torch.equal(logits, expected)
    step.hold(torch.zeros(2, 64), bitmask)
    with pytest.raises(RuntimeError, match="other logits"):
        step.draw(logits)
