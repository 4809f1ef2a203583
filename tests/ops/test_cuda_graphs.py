"""Warm-up and CUDA graphs on a real GPU."""

import pytest
import torch
from support import DRIVER_BACKENDS, GPU_BACKENDS, masked, needs, random_bitmask, run_python

import maskops
from maskops import apply_token_bitmask_inplace as apply

pytestmark = [needs("gpu"), pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_nothing_compiles_or_loads_after_warmup():
    code = """
        import torch, maskops
        from maskops.runtime import cuda_driver
        maskops.warmup(torch.zeros(1, 8, device="cuda", dtype=torch.bfloat16))
        cuda_driver.Gpu.load = None
        import warnings; warnings.filterwarnings("error", "maskops")
        for rows in (1, 3, 20, 64, 200, 700, 3000):
            buffer = torch.zeros(rows, 128_008, device="cuda", dtype=torch.bfloat16)
            bitmask = torch.zeros(rows, 4001, dtype=torch.int32, device="cuda")
            index = torch.arange(rows, device="cuda")
            for logits in (buffer, buffer[:, 1:], buffer[:, 1:-7], buffer[:, ::2]):
                for options in (
                    {}, {"masked_count": 1}, {"masked_count": 127_000}, {"indices": [0]},
                    {"indices": index, "bitmask_indices": index.int()},
                ):
                    maskops.apply_token_bitmask_inplace(logits, bitmask, **options)
                    maskops.masked_sample(logits, bitmask, **options)
                    maskops.masked_sample(logits, bitmask, logprobs=1, **options)
                    maskops.masked_sample(logits, bitmask, top_k=index, min_p=0.1, **options)
        print(bool(buffer.isinf().all()))
    """
    assert run_python(code) == "True"


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_replays_follow_the_bitmask_and_its_indices(backend):
    logits, pool = torch.zeros(4, 5000, device="cuda"), random_bitmask(6, 5000).cuda()
    rows = torch.zeros(4, dtype=torch.int32, device="cuda")
    maskops.warmup(logits, pool, bitmask_indices=rows, backend=backend)
    graph, _ = captured(lambda: apply(logits, pool, bitmask_indices=rows, backend=backend))
    for seed, picks in enumerate(([5, -1, 0, 0], [-1, 2, 99, 1], [-1] * 4)):
        logits.zero_()
        pool.copy_(random_bitmask(6, 5000, seed))
        rows.copy_(torch.tensor(picks))
        graph.replay()
        masks = [pool[p] if 0 <= p < 6 else torch.full_like(pool[0], -(p == -1)) for p in picks]
        assert torch.equal(logits, masked(torch.zeros_like(logits), torch.stack(masks)))


@pytest.mark.parametrize("backend", DRIVER_BACKENDS)
def test_replays_read_a_pinned_bitmask_afresh(backend):
    logits, bitmask = torch.zeros(4, 5000, device="cuda"), random_bitmask(4, 5000).pin_memory()
    maskops.warmup(logits, backend=backend)
    graph, _ = captured(lambda: apply(logits, bitmask, non_blocking=True, backend=backend))
    bitmask.copy_(random_bitmask(4, 5000, seed=1))
    graph.replay()
    assert torch.equal(logits, masked(torch.zeros_like(logits), bitmask))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_what_would_go_stale_is_refused(backend):
    logits, bitmask = torch.zeros(4, 5000, device="cuda"), random_bitmask(4, 5000)
    on_gpu, pinned, seed = bitmask.cuda(), bitmask.pin_memory(), torch.tensor([1], device="cuda")
    maskops.warmup(logits, backend=backend)
    for call, mask, options, message in [
        (apply, bitmask, {"non_blocking": True}, "stale copy of bitmask"),
        (apply, pinned, {}, "stale copy of bitmask"),
        (apply, on_gpu, {"indices": [1]}, "stale copy of indices"),
        (apply, on_gpu, {"bitmask_indices": [-1] * 4}, "stale copy of bitmask_indices"),
        (maskops.masked_argmax, on_gpu, {"indices": []}, "stale copy of indices"),
        (maskops.masked_sample, on_gpu, {"seed": 3}, "same draw"),
        (maskops.masked_sample, on_gpu, {"seed": seed, "temperature": [1] * 4}, "on the host"),
    ]:
        with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
            call(logits, mask, backend=backend, **options)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_replays_draw_by_the_seed_on_the_gpu(backend):
    logits, bitmask = torch.randn(8, 5000, device="cuda"), random_bitmask(8, 5000).cuda()
    seed = torch.zeros(1, dtype=torch.int64, device="cuda")
    maskops.warmup(logits, backend=backend)
    graph, (drawn, best) = captured(
        lambda: (
            maskops.masked_sample(logits, bitmask, seed=seed, backend=backend),
            maskops.masked_argmax(logits, bitmask, backend=backend),
        )
    )
    draws = []
    for value in (1, 2):
        seed.fill_(value)
        graph.replay()
        assert torch.equal(
            drawn, maskops.masked_sample(logits, bitmask, seed=value, backend=backend)
        )
        draws.append(drawn.tolist())
    assert draws[0] != draws[1]
    assert torch.equal(best, masked(logits, bitmask).argmax(1))


def test_replays_follow_every_setting_and_draw_afresh_without_a_seed():
    logits, bitmask = torch.randn(8, 5000, device="cuda"), random_bitmask(8, 5000).cuda()
    top_k, step = (
        torch.full((8,), 50, device="cuda"),
        torch.zeros(8, dtype=torch.int32, device="cuda"),
    )
    maskops.warmup(logits)

    def seeded():
        return maskops.masked_sample(
            logits, bitmask, top_k=top_k, top_p=0.9, seed=3, step=step, logprobs=4
        )

    graph, (result, unseeded) = captured(lambda: (seeded(), maskops.masked_sample(logits, bitmask)))
    draws = []
    for value in (2, 700):
        top_k.fill_(value)
        step += 1
        graph.replay()
        assert all(map(torch.equal, result, seeded()))
        draws.append(unseeded.tolist())
    assert draws[0] != draws[1]


@pytest.mark.parametrize("case", ["device", "host", "pinned", "list", "seed"])
def test_reduce_overhead(case):
    torch._dynamo.reset()
    options = {"indices": [0, 1]} if case == "list" else {}
    settings = {"seed": 4} if case == "seed" else {}

    def step(hidden, bitmask):
        logits = hidden * 2
        drawn = maskops.masked_sample(logits, bitmask, top_k=500, **settings, **options)
        apply(logits, bitmask, **options)
        return logits + 1, drawn

    compiled, hidden = (
        torch.compile(step, mode="reduce-overhead"),
        torch.zeros(2, 999, device="cuda"),
    )
    for seed in range(4):
        bitmask = random_bitmask(2, 999, seed)
        bitmask = {"host": bitmask, "pinned": bitmask.pin_memory()}.get(case, bitmask.cuda())
        logits, drawn = compiled(hidden, bitmask)
        assert torch.equal(logits, masked(hidden + 1, bitmask))
        assert logits.gather(1, drawn[:, None]).isfinite().all()
        assert case != "seed" or torch.equal(drawn, step(hidden, bitmask)[1])
