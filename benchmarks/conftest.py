from pathlib import Path

from maskops.bench.workloads import RECORDED_MASKS, SUITES


def pytest_addoption(parser):
    parser.addoption("--masks", type=Path, default=RECORDED_MASKS, help="an .npz of recorded masks")
    parser.addoption("--suite", action="append", choices=SUITES, help="default: classic")
