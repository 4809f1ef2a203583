import json

import numpy as np
import pytest
import torch
from support import Delegate, needs, random_bitmask, run_python

import maskops
from maskops.bench.contenders import Contender
from maskops.bench.inputs import Inputs
from maskops.bench.runner import WrongResultError, checked_calls
from maskops.bench.workloads import RECORDED_MASKS, Recording, Workload
from maskops.cli import main
from maskops.dispatch import registry
from maskops.dispatch.table.format import read_table
from maskops.dispatch.table.sources import user_table_path

QUICK = ["--device", "cpu", "--seconds", "0.001", "--batch", "2"]


def test_info_gives_each_backends_state():
    output = run_python("import runpy; runpy.run_module('maskops', run_name='__main__')", "info")
    states = [line.split(maxsplit=1) for line in output.splitlines() if line.startswith("  ")]
    assert ["cpu-numpy", "ready"] in states
    assert any(name == "triton" and state.startswith("needs") for name, state in states)
    assert "shipped_table.json, measured on" in output


@needs("xgrammar", "matplotlib")
def test_bench_writes_markdown_json_and_a_plot(tmp_path, capsys):
    files = {
        name: tmp_path / "new" / file
        for name, file in (("markdown", "r.md"), ("json", "r.json"), ("plot", "r.png"))
    }
    outputs = [text for name, path in files.items() for text in (f"--{name}", str(path))]
    assert (
        main(
            ["bench", *QUICK, "--suite", "all", "--only", "auto", "xgrammar-cpu", "torch", *outputs]
        )
        == 0
    )
    assert files["markdown"].read_text(encoding="utf-8").strip() == capsys.readouterr().out.strip()
    assert files["plot"].read_bytes().startswith(b"\x89PNG")
    rows = json.loads(files["json"].read_text())["rows"]
    assert {row["workload"]["suite"] for row in rows} == {
        "classic",
        "call",
        "ragged",
        "subset",
        "choose",
        "sampler",
        "sampler-hard",
    }
    for row in rows:
        workload = row["workload"]
        has_peer = workload["logprobs"] is None and workload["filters"] != "mixed"
        assert row["ours"]["auto"] > 0
        assert list(row["peers"]) == ["torch" if workload["filters"] else "xgrammar-cpu"] * has_peer


def test_bench_prints_no_empty_table(capsys):
    assert main(["bench", *QUICK, "--suite", "call", "--only", "auto"]) == 0
    assert "Speed-ups" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--version"], 0, f"maskops {maskops.__version__}"),
        (["bench", "--seconds", "inf"], 2, "not a time"),
        (["tune", "--seconds", "nan"], 2, "not a time"),
    ],
)
def test_options_that_end_the_program(arguments, status, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == status
    assert message in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("changes", "cut", "message"),
    [
        ({"masks": np.ones((1, 3), np.int64)}, None, "masks is 2-D int64"),
        ({"masks": np.ones((1, 96), bool)}, None, "masks is 2-D bool"),
        ({"steps": np.array([], int)}, None, "steps is empty"),
        ({"steps": [1]}, None, "outside"),
        ({"vocab_size": 97}, None, "vocab_size is 97"),
        ({}, 0, "is no .npz"),
        ({}, 300, "is no .npz"),
    ],
)
def test_a_bad_recording_is_named(changes, cut, message, tmp_path, capsys):
    path = tmp_path / "masks.npz"
    np.savez(path, **{"masks": np.ones((1, 3), np.int32), "steps": [0], "vocab_size": 96} | changes)
    path.write_bytes(path.read_bytes()[:cut])
    assert main(["bench", *QUICK, "--masks", str(path)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("task", ["mask", "argmax", "sample"])
def test_a_wrong_result_is_never_timed(task):
    from maskops.arrays.library import HOST
    from maskops.arrays.torch import LIBRARY

    workload = Workload("classic", "float32", 8, 990, 1000, task=task)
    inputs = Inputs(workload, Recording.load(RECORDED_MASKS), LIBRARY, HOST)
    ignores_the_mask = Contender("lazy", False, lambda _, step: lambda: step.logits.argmax(-1))
    with pytest.raises(WrongResultError):
        checked_calls(ignores_the_mask, inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "host"], "need a GPU"),
        (["--only", "nothing"], "nothing cannot run here"),
        (["--vocab", "10", "--masked", "11"], "cannot mask 11"),
        (["--masks", __file__], "is no .npz"),
    ],
)
def test_bench_explains_bad_options(arguments, message, capsys):
    assert main(["bench", *QUICK, *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("clean_registry")
def test_tune_replaces_a_damaged_table_and_later_calls_use_it(monkeypatch):
    for name in ("triton", "numba-cuda"):  # Their emulators would take hours.
        monkeypatch.setattr(registry.BUILT_IN[name], "missing", lambda: ["a GPU"])
    path = user_table_path()
    path.parent.mkdir()
    path.write_text("{")
    maskops.register_backend("plugin", Delegate)
    with pytest.warns(RuntimeWarning, match="cannot be used"):
        maskops.explain(torch.zeros(1, 64), random_bitmask(1, 64))
    assert main(["tune", *QUICK]) == 0
    assert path.with_name("table.json.bak").read_text() == "{"
    (section,) = read_table(path)
    assert section.versions["numpy"] == np.__version__
    assert all(
        {"plugin", "cpu-numpy"} <= {rank.backend for rank in c.ranking} for c in section.cells
    )
    assert str(path) in maskops.explain(torch.zeros(2, 128_000), random_bitmask(2, 128_000)).table
