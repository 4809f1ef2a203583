import json
import os
import re

import pytest
import torch
from support import ROOT, random_bitmask, use_table

import maskops
from maskops.dispatch import registry
from maskops.dispatch.table.format import Cell, Rank, read_table, write_table
from maskops.dispatch.table.sources import SHIPPED_TABLE

pytestmark = pytest.mark.usefixtures("clean_registry")


def explain():
    return maskops.explain(torch.zeros(1, 32), random_bitmask(1, 32))


@pytest.fixture
def table(monkeypatch, tmp_path):
    path = tmp_path / "tuned.json"
    use_table(monkeypatch, path, {(1, "unknown"): ["torch-compile"], (8, "few"): ["cpu-numpy"]})
    return path


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
    ],
)
def test_a_table_survives_editors(table, save):
    table.write_bytes(save(table.read_text()))
    assert explain().backend == "torch-compile"
    assert str(table) in str(explain())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]}]}", "", "Expecting"),
        ('"format": 1', '"format": 2', "has format 2"),
        ('"batch": 8', '"batch": "8"', '"batch" is'),
        ('"batch": 8', '"batch": 0', "batch below 1"),
        ("{}", "[" * 1000 + "]" * 1000, ""),
        ('"hardware"', '"machine"', '"hardware" is missing'),
        ('["cpu-numpy", [], 100]', '"cpu-numpy"', "a ranking holds"),
        ("cpu-numpy", "cpu-numba", "edited"),
    ],
)
def test_a_damaged_table_is_named_and_none_of_it_is_used(table, old, new, cause):
    table.write_text(table.read_text().replace(old, new))
    with pytest.warns(RuntimeWarning, match=f"{re.escape(str(table))}.*{cause}"):
        explanation = explain()
    assert explanation.backend != "torch-compile"
    assert str(SHIPPED_TABLE) in explanation.table


def test_cells_of_a_later_release_are_kept_and_not_used(table):
    (section,) = read_table(table)
    later = Cell("verify", 4, 1, "unknown", (Rank("cpu-numpy", (), 1),))
    write_table(table, [section._replace(cells=(later, *section.cells))])
    assert explain().backend == "torch-compile"
    assert later in read_table(table)[0].cells


def test_a_named_table_that_is_missing_is_reported(table):
    table.unlink()
    with pytest.warns(RuntimeWarning, match="No such file"):
        explain()


def test_a_table_from_other_hardware_is_not_applied(monkeypatch, tmp_path):
    use_table(monkeypatch, tmp_path / "t.json", {(1, "unknown"): ["torch-compile"]}, "Abacus")
    with pytest.warns(RuntimeWarning, match="tuned on Abacus"):
        assert explain().backend != "torch-compile"


def test_a_backend_that_has_gone_is_passed_over(monkeypatch, tmp_path):
    use_table(monkeypatch, tmp_path / "t.json", {(1, "unknown"): ["uninstalled", "cpu-numpy"]})
    assert explain().backend == "cpu-numpy"


def test_a_failed_write_leaves_the_old_table(table, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    before = table.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_table(table, [])
    assert table.read_bytes() == before
    assert list(table.parent.iterdir()) == [table]


def test_format_1_opens_whole():
    (section,) = read_table(ROOT / "tests" / "data" / "table_format_1.json")
    assert (section.kind, section.hardware, section.versions) == ("cuda", "GPU", {"torch": "2.11"})
    assert [cell[:4] for cell in section.cells] == [
        ("mask", 2, 64, "few"),
        ("choose", 4, 1, "unknown"),
    ]
    assert section.cells[0].ranking == (
        Rank("triton", (4, 32, 2, 1), 5.5),
        Rank("torch-compile", (), 12),
    )


@pytest.mark.needs("triton", "numba_cuda")
def test_the_shipped_table_names_tiles_that_exist():
    sections = read_table(SHIPPED_TABLE)
    assert {section.kind for section in sections} == {"cpu", "cuda"}
    for cell in (cell for section in sections for cell in section.cells):
        for rank in cell.ranking:
            assert rank.tile in registry.find(rank.backend).backend().tiles(cell.operation)


def test_tuning_prefers_the_tile_that_is_never_far_behind():
    from maskops.bench.tuning import _ranking

    small, middle, large = (("cpu-numpy", (size,)) for size in (1, 2, 3))
    real = {small: 300, middle: 310, large: 340}
    open_masks = {small: 160, middle: 30, large: 25}
    assert _ranking([(1, real)])[0].tile == (1,)
    assert _ranking([(1, open_masks)])[0].tile == (3,)
    assert _ranking([(6, real), (1, open_masks)])[0] == ("cpu-numpy", (2,), 310)
