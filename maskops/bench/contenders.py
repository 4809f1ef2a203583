"""Our backends and the installed peers, each called the way its users call it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import maskops
from maskops.arrays.library import HOST, Array, Device, Library
from maskops.arrays.lookup import is_installed
from maskops.bench import peer_samplers
from maskops.bench.inputs import Step
from maskops.bench.workloads import Workload
from maskops.dispatch import registry
from maskops.dispatch.diagnostics import backend_problems

Call = Callable[[], Array]

_DISTINCT_DRAWS = 31

AUTO = "auto"
PEER_DEFAULT = {"cpu": "xgrammar-cpu", "cuda": "xgrammar-triton", "hip": "xgrammar-triton"}
VLLM = "vllm"
COMPILE_BASELINE = "xgrammar-torch-compile"


class Contender(NamedTuple):
    name: str
    is_peer: bool
    bind: Callable[[Workload, Step], Call | None]
    """None where the contender has no such call."""


def ours(library: Library, device: Device, only: Collection[str] | None = None) -> list[Contender]:
    problems = backend_problems(library, device, only)
    names = [name for name, problem in problems.items() if not problem]
    return [Contender(name, False, partial(_bind_ours, name)) for name in (AUTO, *names)]


def _bind_ours(backend: str, workload: Workload, step: Step) -> Call | None:
    if workload.filters and backend != AUTO and not registry.named(backend)[0].backend().fuses:
        return None  # The plain sampler is no backend's own.
    functions: dict[str, Callable[..., Array]] = {
        "mask": maskops.apply_token_bitmask_inplace,
        "argmax": maskops.masked_argmax,
        "sample": maskops.masked_sample,
    }
    options: dict[str, Any] = {} if backend == AUTO else {"backend": backend}
    if step.indices is not None:
        options["indices"] = step.indices
    if workload.source == "pinned, non_blocking":
        options["non_blocking"] = True
    if workload.filters:
        options |= step.settings
    if workload.logprobs is not None:
        options["logprobs"] = workload.logprobs
    call = partial(functions[workload.task], step.logits, step.bitmask, **options)
    if not workload.filters or workload.suite == "call-forms":
        return call
    # The time depends on what is drawn, so one lucky step must not stand for all.
    calls = cycle([partial(call, step=options["step"] + n) for n in range(_DISTINCT_DRAWS)])
    return lambda: next(calls)()


def peers(library: Library, device: Device) -> list[Contender]:
    found = []
    has_torch = library.name == "torch"
    if has_torch and is_installed("xgrammar"):
        for backend in ("cpu",) if device == HOST else ("triton", "cuda"):
            found.append(_peer(f"xgrammar-{backend}", "xgrammar", backend=backend))
        found.append(_peer(COMPILE_BASELINE, "xgrammar", backend="torch_compile"))
    for name, package in (("llguidance", "llguidance"), ("outlines", "outlines_core.kernels")):
        if is_installed(package.partition(".")[0]):
            kinds = ["torch"] * has_torch + ["numpy"] * (device == HOST)
            found += [_peer(f"{name}-{kind}", f"{package}.{kind}") for kind in kinds]
    if has_torch:
        found.append(Contender("torch", True, peer_samplers.bind_torch))
    if has_torch and device.is_gpu and is_installed("flashinfer"):
        found.append(Contender("flashinfer", True, peer_samplers.bind_flashinfer))
    if has_torch and device.is_gpu and is_installed("vllm"):
        for name, is_seeded in ((VLLM, False), ("vllm-seeded", True)):
            found.append(Contender(name, True, partial(peer_samplers.bind_vllm, is_seeded)))
    return found


def _peer(name: str, module: str, **options: Any) -> Contender:
    def bind(workload: Workload, step: Step) -> Call | None:
        logits, bitmask, indices, _ = step
        if workload.filters or workload.index_tensor:
            return None
        takes_numpy = module.endswith("numpy")
        if (indices is not None and module != "xgrammar") or (
            takes_numpy and workload.dtype != "float32"
        ):
            return None
        if takes_numpy and hasattr(logits, "numpy"):
            logits, bitmask = logits.numpy(), bitmask.numpy()
        apply = importlib.import_module(module).apply_token_bitmask_inplace
        keywords = options if indices is None else {**options, "indices": indices}
        mask: Call = partial(apply, logits, bitmask, **keywords)
        if workload.source != "device":
            later = workload.source == "pinned, non_blocking"

            def mask() -> None:
                apply(logits, bitmask.to(logits.device, non_blocking=later), **keywords)

        if workload.task == "mask":
            return mask
        if workload.task == "argmax":
            return lambda: (mask(), logits.argmax(-1))[1]
        return None if takes_numpy else lambda: (mask(), peer_samplers.draw(logits))[1]

    return Contender(name, True, bind)
