"""Times decode steps at batch 64 inside a real server on the CPU, with the plugin off and on.

    tests/engines/run vllm FOLDER benchmarks/engine_steps.py vllm

A second plugin holds the clock. It times the engine's whole mask-and-sample stage, less the model's
last layer in vLLM and the filling of the bitmask in SGLang, which maskops does not touch.
"""

import argparse
import json
import os
import pkgutil
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise, product
from pathlib import Path
from statistics import geometric_mean, median

MODES = ("", "mask", "sample")
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature 0.8": {"temperature": 0.8},
    "top-k 50, top-p 0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top-p 0.95": {"temperature": 1, "top_p": 0.95},
}
TEXT = {"type": "string"}
CITY = {"type": "object", "properties": {"name": TEXT, "fact": TEXT}, "required": ["name", "fact"]}
REQUEST = {
    "prompt": "Five cities, in JSON: ",
    "schema": {"type": "array", "items": CITY, "minItems": 5},
    "tokens": 24,
}
_STAGES = {
    "vllm": (
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.sample",
        "vllm.model_executor.layers.logits_processor:LogitsProcessor.forward",
    ),
    "sglang": (
        "sglang.srt.model_executor.model_runner:ModelRunner.sample",
        "sglang.srt.sampling.grammar_mask:build_grammar_mask",
    ),
}
"""The function that is timed, and the one within it that is not."""


def clock(path, on_return):
    owner, name = path.rsplit("." if "." in path.partition(":")[2] else ":", 1)
    original = getattr(pkgutil.resolve_name(owner), name)

    def timed(*arguments, **keywords):
        start = time.perf_counter()
        result = original(*arguments, **keywords)
        on_return(time.perf_counter() - start, result)
        return result

    setattr(pkgutil.resolve_name(owner), name, timed)


def install_clock():
    """The plugin. Each step writes a line: its rows, the stage's seconds, and when it ended."""
    stage, untimed = _STAGES[os.environ["CLOCK_ENGINE"]]
    others = []

    def write(seconds, result):
        ids = result[0].sampled_token_ids if isinstance(result, tuple) else result
        with open(os.environ["CLOCK_FILE"], "a") as steps:
            print(json.dumps([len(ids), seconds - sum(others), time.perf_counter()]), file=steps)
        others.clear()

    clock(untimed, lambda seconds, _: others.append(seconds))
    clock(stage, write)


@contextmanager
def clocked_server(engine, mode):
    """Gives a function that decodes a batch, and returns each step's stage and whole time in ms."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/engines"))
    import servers

    group = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}[engine]
    server_class = {"vllm": servers.VllmCpuServer, "sglang": servers.SglangServer}[engine]

    def decode(settings):
        log.write_text("")
        server.generate(**REQUEST, **settings, copies=servers.BATCH)
        steps = map(json.loads, log.read_text().splitlines())
        full = [step for step in steps if step[0] == servers.BATCH][2:]
        return [(1e3 * step[1], 1e3 * (step[2] - last[2])) for last, step in pairwise(full)]

    with tempfile.TemporaryDirectory() as folder:
        log, plugins = Path(folder, "steps"), {group: "engine_steps:install_clock"}
        variables = {"PYTHONPATH": str(Path(__file__).resolve().parent), "CLOCK_ENGINE": engine}
        with server_class(folder, mode, plugins=plugins, CLOCK_FILE=log, **variables) as server:
            yield decode


def measure(engine):
    """For each mode and setting, the two medians. The servers take turns, as the load drifts."""
    modes = [{name: [] for name in SETTINGS} for _ in MODES]
    with ExitStack() as stack:
        decoders = [stack.enter_context(clocked_server(engine, mode)) for mode in MODES]
        for _, name, (decode, times) in product(
            range(3), SETTINGS, zip(decoders, modes, strict=True)
        ):
            times[name] += decode(SETTINGS[name])
    return [
        {name: list(map(median, zip(*steps, strict=True))) for name, steps in times.items()}
        for times in modes
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=list(_STAGES))
    engine = parser.parse_args().engine
    off, masking, sampling = measure(engine)
    print(f"| {engine}, ms | Stage: off | `mask` | `sample` | Step: off | `mask` | `sample` |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in SETTINGS:
        stages, steps = zip(off[name], masking[name], sampling[name], strict=True)
        cells = [f"{value:.1f}" for value in stages] + [f"{value:.0f}" for value in steps]
        print(f"| {name} | {' | '.join(cells)} |")
    stage, step = (geometric_mean(off[n][at] / sampling[n][at] for n in SETTINGS) for at in (0, 1))
    print(f"\nOff over `sample`, geometric mean: {stage:.1f} for the stage, {step:.2f} for a step.")


if __name__ == "__main__":
    main()
