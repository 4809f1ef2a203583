"""The command line: info, bench and tune."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from maskops import __version__
from maskops.arrays.library import HOST, Device, Library
from maskops.arrays.lookup import is_installed
from maskops.bench import contenders, runner, tuning
from maskops.bench.report import Report
from maskops.bench.workloads import (
    GPU_SUITES,
    RECORDED_MASKS,
    SUITES,
    Recording,
    Shapes,
    suite_workloads,
)
from maskops.contract.backend import BackendError
from maskops.contract.spec import NEGATIVE_INFINITY_BITS
from maskops.dispatch.diagnostics import backend_problems, devices
from maskops.dispatch.selector import BACKEND_VARIABLE
from maskops.dispatch.table.format import TableError, read_table, write_table
from maskops.dispatch.table.sources import (
    forget_tables,
    hardware_name,
    sources_for,
    user_table_path,
)


def info(arguments: argparse.Namespace) -> None:
    print(", ".join(f"{name} {version}" for name, version in runner.versions().items()))
    for device, library in devices().items():
        print(f"\n{device}: {hardware_name(library, device)}")
        sources = list(map(str, sources_for(library, device)))
        for source in sources or ["none; backends are tried in this order"]:
            print(f"  table: {source}")
        for name, problem in backend_problems(library, device).items():
            print(f"  {name:<14} {problem or 'ready'}")


def bench(arguments: argparse.Namespace) -> None:
    device, library = _timed_devices(arguments)[-1]
    if arguments.plot and not is_installed("matplotlib"):
        raise ValueError('--plot needs matplotlib: pip install "maskops-kernels[plot]"')
    for path in filter(None, (arguments.markdown, arguments.json, arguments.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.pop(BACKEND_VARIABLE, None)  # It would take over the column for auto.
    on_gpu = device != HOST
    possible = [suite for suite in SUITES if on_gpu or suite not in GPU_SUITES]
    suites = possible if "all" in arguments.suite else arguments.suite
    if not set(suites) <= set(possible):
        raise ValueError(f"the suites {', '.join(GPU_SUITES)} need a GPU")
    dtypes = arguments.dtype or (["float32", "bfloat16"] if on_gpu else ["float32"])
    if "bfloat16" in dtypes and library.name != "torch":
        raise ValueError("bfloat16 is timed on torch tensors, and torch is not installed")
    shapes = Shapes(dtypes, arguments.batch, arguments.masked, arguments.vocab, arguments.every)
    recording = Recording.load(arguments.masks)
    workloads = [w for s in suites for w in suite_workloads(s, shapes, on_gpu, recording.vocab)]

    ours = contenders.ours(library, device, arguments.only)
    field = {c.name: c for c in ours + contenders.peers(library, device)}
    if unknown := set(arguments.only or ()) - set(field):
        raise ValueError(
            f"{', '.join(sorted(unknown))} cannot run here; `maskops info` lists the backends "
            f"that can, beside these: {', '.join(field)}"
        )
    chosen = [field[name] for name in arguments.only or field]
    rows = runner.run(workloads, chosen, recording, library, device, arguments.seconds)
    if not rows:
        raise ValueError(f"none of {', '.join(c.name for c in chosen)} runs these suites")
    hardware = hardware_name(library, device)
    if not on_gpu and arguments.threads:
        hardware += f", {arguments.threads} thread{'s' * (arguments.threads > 1)}"
    report = Report(device.kind, hardware, runner.versions(), arguments.masks.name, rows)
    print(report.to_markdown())
    if arguments.markdown:
        arguments.markdown.write_text(report.to_markdown(), encoding="utf-8")
    if arguments.json:
        arguments.json.write_text(report.to_json(), encoding="utf-8")
    if arguments.plot:
        from maskops.bench.plot import save_plot

        save_plot(report, arguments.plot)


def tune(arguments: argparse.Namespace) -> None:
    path, recording = arguments.output or user_table_path(), Recording.load(arguments.masks)
    path.parent.mkdir(parents=True, exist_ok=True)
    measured = [
        tuning.tune(library, device, recording, arguments.batch, arguments.seconds)
        for device, library in _timed_devices(arguments)
    ]
    try:
        earlier = read_table(path) if path.exists() else []
    except TableError as error:
        kept = path.replace(path.with_name(f"{path.name}.bak")) if path.is_file() else path
        print(f"{error}; it is now {kept}", file=sys.stderr)
        earlier = []
    # Machines that share a home folder each keep their section.
    write_table(path, {(s.kind, s.hardware): s for s in earlier + measured}.values())
    forget_tables()
    for section in measured:
        leaders = dict.fromkeys(cell.ranking[0].backend for cell in section.cells)
        print(f"{section.hardware}: {len(section.cells)} cells, led by {', '.join(leaders)}")
    print(f"wrote {path}")


def _timed_devices(arguments: argparse.Namespace) -> list[tuple[Device, Library]]:
    if arguments.threads:  # Before torch and numba load.
        os.environ.update(
            OMP_NUM_THREADS=str(arguments.threads), NUMBA_NUM_THREADS=str(arguments.threads)
        )
    found = [
        (device, library)
        for device, library in devices().items()
        if library.name != "cupy" and arguments.device in (None, "cpu" if device == HOST else "gpu")
    ]
    if not found:
        raise ValueError("timing a GPU needs a torch that sees one")
    return found


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0 and up to 3600")
    return float(text)


def _masked(text: str) -> int | None:
    return None if text == "real" else 0 if text == "0" else _positive(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="maskops", description="Masking and sampling for LLM decoding."
    )
    parser.add_argument("--version", action="version", version=f"maskops {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="versions, devices, backends, table").set_defaults(run=info)
    comparing = commands.add_parser("bench", help="time the backends beside the installed peers")
    fitting = commands.add_parser("tune", help="fit the selector to this machine")
    comparing.set_defaults(run=bench, seconds=0.05)
    fitting.set_defaults(run=tune, seconds=0.005)
    for add in (comparing.add_argument, fitting.add_argument):
        add("--device", choices=("cpu", "gpu"), help="default: bench the GPU if any; tune both")
        add("--batch", nargs="+", type=_positive, help="batch sizes")
        add("--masks", type=Path, default=RECORDED_MASKS, help="an .npz of recorded masks")
        add("--threads", type=_positive, help="CPU threads for every contender")
        add("--seconds", type=_seconds, help="about how long to time each figure")
    fitting.add_argument("--output", type=Path, help="default: MASKOPS_TABLE or the cache folder")
    add = comparing.add_argument
    add("--suite", nargs="+", choices=(*SUITES, "all"), default=["classic", "call", "sampler"])
    add("--dtype", nargs="+", choices=list(NEGATIVE_INFINITY_BITS))
    add("--masked", nargs="+", type=_masked, help="tokens masked in each row, or 'real'")
    add("--vocab", nargs="+", type=_positive, help="vocabulary sizes for the random masks")
    add("--every", type=_positive, help="mask only every n-th row, through indices")
    add("--only", nargs="+", metavar="NAME", help="the backends and peers to time")
    for output in ("--markdown", "--json", "--plot"):
        add(output, type=Path, metavar="FILE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, BackendError, runner.WrongResultError) as error:
        print(f"maskops: {error}", file=sys.stderr)
        return 1
    return 0
