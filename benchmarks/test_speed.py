"""`maskops bench` as a pytest-benchmark suite, for saving runs and comparing them."""

from functools import lru_cache

import pytest

from maskops.arrays.library import HOST
from maskops.bench import contenders
from maskops.bench.inputs import Inputs
from maskops.bench.runner import allow_recompiles, checked_calls
from maskops.bench.timing import measure
from maskops.bench.workloads import GPU_SUITES, Recording, Shapes, suite_workloads
from maskops.dispatch.diagnostics import devices

DEVICE, LIBRARY = [pair for pair in devices().items() if pair[1].name != "cupy"][-1]


def pytest_generate_tests(metafunc):
    recording = Recording.load(metafunc.config.getoption("masks"))
    shapes = Shapes(["float32", "bfloat16"] if LIBRARY.name == "torch" else ["float32"])
    workloads = [
        workload
        for suite in metafunc.config.getoption("suite") or ["classic"]
        if DEVICE != HOST or suite not in GPU_SUITES
        for workload in suite_workloads(suite, shapes, DEVICE != HOST, recording.vocab)
    ]
    field = contenders.ours(LIBRARY, DEVICE) + contenders.peers(LIBRARY, DEVICE)
    metafunc.parametrize("workload", workloads, ids=lambda w: str(w).replace(" ", "-"))
    metafunc.parametrize("contender", field, ids=lambda contender: contender.name)


@lru_cache(maxsize=1)
def inputs_of(workload, masks):
    allow_recompiles(LIBRARY)
    return Inputs(workload, Recording.load(masks), LIBRARY, DEVICE)


class MeasuredClock:
    """Advances by what `measure` finds, since pytest-benchmark's own clock cannot see a GPU."""

    now = 0.0

    def __call__(self):
        return self.now


CLOCK = MeasuredClock()


@pytest.mark.benchmark(timer=CLOCK)
def test_speed(benchmark, workload, contender, pytestconfig):
    inputs = inputs_of(workload, pytestconfig.getoption("masks"))
    try:
        calls = checked_calls(contender, inputs)
    except Exception as error:
        if not contender.is_peer:
            raise
        pytest.skip(f"{contender.name} fails here: {error!s:.200}")
    if not calls:
        pytest.skip(f"{contender.name} has no such call")

    def one_round():
        CLOCK.now += measure(inputs, calls, seconds=0.01) / 1e6

    benchmark.group, benchmark.name = str(workload), contender.name
    benchmark.pedantic(one_round, rounds=5)
