"""Without a GPU, the GPU kernels run in their compilers' emulators."""

import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = os.environ["NUMBA_ENABLE_CUDASIM"] = "1"


def pytest_addoption(parser):
    parser.addoption("--engine", choices=("vllm", "sglang"), help="for tests/engines")
    parser.addoption(
        "--require",
        default="",
        help="comma-separated modules, and 'gpu', whose absence fails tests instead of skipping",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*names): modules, or 'gpu', that the test needs")
    config.addinivalue_line("markers", "hub: downloads a model from huggingface.co")


def pytest_runtest_setup(item):
    for name in (name for marker in item.iter_markers("needs") for name in marker.args):
        if not (torch.cuda.is_available() if name == "gpu" else importlib.util.find_spec(name)):
            required = name in item.config.getoption("require").split(",")
            (pytest.fail if required else pytest.skip)(f"needs {name}")


@pytest.fixture(autouse=True)
def default_settings(monkeypatch, tmp_path):
    """Keeps the developer's own variables and tuned table out of the tests."""
    from maskops.dispatch.table import sources

    monkeypatch.delenv("MASKOPS_BACKEND", raising=False)
    monkeypatch.delenv("MASKOPS_TABLE", raising=False)
    monkeypatch.setattr(sources, "cache_folder", lambda: tmp_path / "cache")
    sources.forget_tables()


@pytest.fixture
def clean_registry(monkeypatch):
    """Forgets the test's plugins, verdicts and warnings afterwards."""
    from maskops.dispatch import registry, selector
    from maskops.runtime import process

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(selector, "_probed", set())
    monkeypatch.setattr(process, "_warned", set())


@pytest.fixture(scope="session")
def pretrained():
    """SmolLM2 and its tokenizer."""
    from support import example

    return example("generate_json").load()
