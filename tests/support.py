"""Helpers that several test modules use."""

import importlib.util
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import maskops

ROOT = Path(__file__).parents[1]
needs = pytest.mark.needs
DEVICES = ["cpu", pytest.param("cuda", marks=needs("gpu"))]
DRIVER_BACKENDS = [
    pytest.param("triton", marks=needs("triton")),
    pytest.param("cuda-cupy", marks=needs("cupy")),
    pytest.param("numba-cuda", marks=needs("numba_cuda")),
]
GPU_BACKENDS = [*DRIVER_BACKENDS, "torch-compile"]


def random_bitmask(rows, vocab, seed=0):
    words = np.random.default_rng(seed).integers(-(2**31), 2**31, (rows, -(-vocab // 32)), np.int32)
    return torch.from_numpy(words)


def masked(logits, bitmask):
    """The expected result, through torch alone."""
    tokens = torch.arange(logits.shape[-1], device=logits.device)
    bits = bitmask.to(logits.device)[..., tokens // 32] >> tokens % 32 & 1
    return logits.masked_fill(bits == 0, -math.inf)


def keep_busy(seconds):
    """Occupies the current stream, and gives an event that fires when that ends."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


def run_python(code, *arguments, cwd=ROOT, **variables):
    """Runs code in a new process, outside the emulators, and gives its output."""
    hidden = ("TRITON_INTERPRET", "NUMBA_ENABLE_CUDASIM", "PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    program = [str(code)] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    result = subprocess.run(
        [sys.executable, *program, *arguments],
        env=environment | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / f"docs/examples/{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pip_install(requirement, site):
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)


class Delegate(maskops.Backend):
    """A plugin that is right, and counts its calls."""

    def __init__(self):
        self.calls = self.preparations = 0

    def unsupported(self, spec):
        return []

    def prepare_mask(self, spec, tile):
        from maskops.backends.cpu_numpy import BACKEND

        self.preparations += 1
        mask = BACKEND.prepare_mask(spec, tile)

        def counted(*arguments):
            self.calls += 1
            mask(*arguments)

        return counted


def use_table(monkeypatch, path, rankings, hardware=None):
    """Ranks backends for the host; `rankings` maps (batch, masked count) to names."""
    from maskops.arrays.library import HOST
    from maskops.arrays.lookup import library_named
    from maskops.dispatch.table.format import Cell, Rank, Section, write_table
    from maskops.dispatch.table.sources import hardware_name

    cells = [
        Cell("mask", 4, *key, tuple(Rank(name, (), 100 * (n + 1)) for n, name in enumerate(names)))
        for key, names in rankings.items()
    ]
    hardware = hardware or hardware_name(library_named("numpy"), HOST)
    write_table(path, [Section("cpu", hardware, {}, tuple(cells))])
    monkeypatch.setenv("MASKOPS_TABLE", str(path))
