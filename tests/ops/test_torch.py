"""Autograd, torch.compile, and torch's other tracers and transforms."""

import pytest
import torch
from support import DEVICES, masked, random_bitmask, run_python
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import maskops
from maskops import apply_token_bitmask_inplace as apply

pytestmark = pytest.mark.parametrize("device", DEVICES)


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_equal_those_of_masked_fill(device, compiled):
    bitmask = random_bitmask(3, 100).to(device)
    weights = torch.randn(3, 2, 100, device=device, requires_grad=True)

    def forward(weights):
        logits = (weights * 2)[:, -1, :]
        apply(logits, bitmask)
        return logits

    ours = (torch.compile(forward, fullgraph=True, backend="aot_eager") if compiled else forward)(
        weights
    )
    theirs = masked((weights * 2)[:, -1, :], bitmask)
    assert torch.equal(ours, theirs)
    gradients = [torch.autograd.grad(x.logsumexp(-1).sum(), weights)[0] for x in (ours, theirs)]
    torch.testing.assert_close(*gradients)
    assert not gradients[0][:, -1][theirs.isinf()].any()


def test_forward_mode_gradients_are_masked_too(device):
    bitmask, zeros = random_bitmask(1, 64), torch.zeros(1, 64, device=device)
    apply(zeros.clone(), bitmask)
    with forward_ad.dual_level():
        logits = forward_ad.make_dual(zeros, zeros + 1)
        apply(logits, bitmask)
        assert torch.equal(forward_ad.unpack_dual(logits).tangent == 0, zeros.isinf())
    assert zeros.isinf().any()


def test_compiled_calls_refuse_bools_and_take_numpy_logits(device):
    bitmask = random_bitmask(2, 64)
    step = torch.compile(apply, fullgraph=True, backend="aot_eager")
    with pytest.raises(TypeError, match="indices has dtype bool"):
        step(torch.zeros(2, 64, device=device), bitmask, indices=[True, 0])
    logits = torch.randn(2, 64)
    expected = masked(logits, bitmask)
    best = torch.compile(maskops.masked_argmax, backend="aot_eager")(logits.numpy(), bitmask)
    step(logits.numpy(), bitmask)
    assert torch.equal(logits, expected)
    assert best.tolist() == expected.argmax(1).tolist()


def test_only_torch_compile_takes_logits_that_record_gradients(device):
    logits, bitmask = (
        torch.ones(1, 64, device=device, requires_grad=True) * 2,
        random_bitmask(1, 64),
    )
    assert maskops.explain(logits, bitmask).backend == "torch-compile"
    with torch.no_grad():
        usual = maskops.explain(logits, bitmask).backend
    with pytest.raises(maskops.BackendError, match="gradients"):
        apply(logits, bitmask, backend=usual)
    assert maskops.masked_argmax(logits, bitmask) == masked(logits, bitmask).argmax()


def test_the_write_counts_for_autograds_version_check(device):
    saved = torch.ones(1, 64, device=device, requires_grad=True).exp()
    with torch.no_grad():
        apply(saved, random_bitmask(1, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_fullgraph_with_a_changing_batch(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(hidden, bitmask, rows):
        logits = hidden + 1
        best = maskops.masked_argmax(logits, bitmask)
        apply(logits[:, :100], bitmask, indices=rows)
        return logits, best

    counts = []
    for batch in (5, 9, 2, 33):
        hidden, bitmask = torch.randn(batch, 120, device=device), random_bitmask(batch, 120, batch)
        logits, best = step(hidden, bitmask.to(device), torch.arange(batch, device=device))
        assert torch.equal(logits[:, :100], masked(hidden[:, :100] + 1, bitmask))
        assert torch.equal(logits[:, 100:], hidden[:, 100:] + 1)
        assert torch.equal(best, masked(hidden + 1, bitmask).argmax(-1))
        counts.append(graphs_compiled())
    assert len(set(counts)) == 1


def test_compiled_calls_take_lists_and_numpy_and_draw_afresh(device):
    @torch.compile(fullgraph=True)
    def step(logits, bitmask):
        apply(logits, bitmask, indices=[0, 2], bitmask_indices=(0, 2), backend="auto")
        draws = [maskops.masked_sample(logits, bitmask, temperature=0.8) for _ in range(2)]
        return *draws, maskops.masked_sample(logits, bitmask, seed=4)

    logits, bitmask = torch.zeros(8, 999, device=device), random_bitmask(8, 999)
    first, second, seeded = step(logits, bitmask.numpy())
    assert logits.isinf().any(1).nonzero().ravel().tolist() == [0, 2]
    assert not torch.equal(first, second)
    assert not torch.equal(first, step(logits, bitmask.numpy())[0])
    assert torch.equal(seeded, maskops.masked_sample(logits, bitmask, seed=4))


def test_the_first_call_of_a_process_may_be_a_compiled_one(device):
    code = f"""
        import torch, maskops
        logits = torch.zeros(1, 40, device="{device}")
        apply = maskops.apply_token_bitmask_inplace
        step = torch.compile(apply, fullgraph=True, backend="aot_eager")
        step(logits, torch.tensor([[-1, 0]], dtype=torch.int32))
        print(int(logits.isinf().sum()))
    """
    assert run_python(code) == "8"


def test_tracing_never_looks_into_sys_modules(device):
    """dynamo walks any dictionary that traced code touches, and fails if an import changes it."""
    code = f"""
        import sys, torch, maskops
        from torch._dynamo.variables.builder import VariableBuilder
        seen, wrap = [], VariableBuilder.__call__
        VariableBuilder.__call__ = lambda self, value: seen.append(value) or wrap(self, value)

        @torch.compile(fullgraph=True, backend="eager")
        def step(logits, bitmask):
            maskops.apply_token_bitmask_inplace(logits, bitmask)
            return maskops.masked_argmax(logits, bitmask)

        print(int(step(torch.zeros(8, device="{device}"), torch.tensor([4]).int())))
        print(len(seen) > 0, any(value is sys.modules for value in seen))
    """
    assert run_python(code).split() == ["2", "True", "False"]


def test_opcheck(device):
    import maskops.ops.torch_ops  # noqa: F401

    arrays = torch.randn(3, 100, device=device), random_bitmask(3, 100).to(device)
    options = 90, torch.tensor([0, 2], device=device), None, 0, False, None, None
    results = [
        torch.library.opcheck(torch.ops.maskops.apply_token_bitmask_inplace, (*arrays, *options)),
        torch.library.opcheck(
            torch.ops.maskops.masked_sample, (*arrays, 0.5, None, torch.tensor(1), *options)
        ),
        torch.library.opcheck(
            torch.ops.maskops.masked_sample_with_logprobs,
            (2, "filters", *arrays, 0.5, None, torch.tensor(1), *options, 5),
        ),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


def test_eager_calls_never_load_the_op(device):
    code = f"""
        import sys, torch, maskops
        logits = torch.zeros(1, 40, device="{device}")
        maskops.apply_token_bitmask_inplace(logits, maskops.allocate_token_bitmask(1, 40))
        print("maskops.ops.torch_ops" in sys.modules)
    """
    assert run_python(code) == "False"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_torch_compile_backend_compiles_nothing_after_warmup(device, dtype):
    maskops.warmup(torch.zeros(1, 8, device=device, dtype=dtype), backend="torch-compile")
    before = graphs_compiled()
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode
    for rows, width in ((1, 4096), (2, 4096), (32, 1024), (7, 5001), (1, 5001), (64, 50_258)):
        for count, mode in zip((None, 1, rows), modes, strict=True):
            with mode():
                logits = torch.zeros(rows * width + 1, device=device, dtype=dtype)
                logits = logits[count == 1 :][: rows * width].view(rows, width)
                bitmask = random_bitmask(rows, width).to(device)
                expected = masked(logits, bitmask)[:count]
                apply(logits, bitmask, indices=count and range(count), backend="torch-compile")
                assert torch.equal(logits[:count], expected)
    assert graphs_compiled() == before


def mask_and_choose(logits, bitmask):
    best, logits = maskops.masked_argmax(logits, bitmask), logits.clone()
    apply(logits, bitmask)
    return logits, best


class Step(torch.nn.Module):
    def forward(self, logits, bitmask):
        return mask_and_choose(logits, bitmask)


TRACERS = {
    "make_fx": lambda *arrays: make_fx(mask_and_choose)(*arrays),
    "make_fx symbolic": lambda *arrays: make_fx(mask_and_choose, tracing_mode="symbolic")(*arrays),
    "make_fx pre_dispatch": lambda *arrays: make_fx(mask_and_choose, pre_dispatch=True)(*arrays),
    "export": lambda *arrays: torch.export.export(Step(), arrays).module(),
    "jit.trace": lambda *arrays: torch.jit.trace(mask_and_choose, arrays),
    "functionalize": lambda *arrays: torch.func.functionalize(mask_and_choose),
    "vmap": lambda *arrays: torch.func.vmap(mask_and_choose),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_and_transforms_keep_the_mask(device, tracer):
    first, second = (
        (torch.randn(3, 100, device=device), random_bitmask(3, 100, seed).to(device))
        for seed in (0, 1)
    )
    for _ in range(2):  # The warm path must notice too.
        mask_and_choose(*first)
    logits, best = TRACERS[tracer](*first)(*second)
    assert torch.equal(logits, masked(*second))
    assert torch.equal(best, logits.argmax(1))


def test_a_first_call_inside_a_transform_does_no_harm(device):
    code = f"""
        import warnings, torch, maskops
        warnings.filterwarnings("error", "maskops")
        logits, bitmask = torch.tensor([4.0, 3, 2, 1], device="{device}"), torch.tensor([6]).int()
        def loss(logits):
            best, logits = maskops.masked_argmax(logits, bitmask), logits * 2
            maskops.apply_token_bitmask_inplace(logits, bitmask)
            return logits.exp().sum() * best
        print(torch.func.grad(loss)(logits).nonzero().ravel().tolist())
        print(int(maskops.masked_argmax(logits, bitmask)))
    """
    assert run_python(code).splitlines() == ["[1, 2]", "1"]


def test_tensors_with_no_memory_are_refused(device):
    bitmask = random_bitmask(2, 64).to(device)
    freed = torch.zeros(2, 64, device=device)
    for _ in range(2):
        mask_and_choose(freed, bitmask)
    freed.untyped_storage().resize_(0)
    for logits in (freed, torch._to_functional_tensor(torch.zeros(2, 64, device=device))):
        for call in (apply, maskops.masked_argmax):
            with pytest.raises(ValueError, match="logits has no memory"):
                call(logits, bitmask)


def test_compiled_sampling_takes_every_setting(device):
    def step(logits, bitmask, top_p, steps):
        return maskops.masked_sample(
            logits, bitmask, temperature=[0.5, 0, 1], top_k=40, top_p=top_p, min_p=[0.01, None, 0],
            top_p_after=("min_p", "top_k"), seed=[1, 2**63 + 5, 3], step=steps, logprobs=3,
            logprobs_after="filters",
        )  # fmt: skip

    logits, bitmask = torch.randn(3, 999, device=device), random_bitmask(3, 999).to(device)
    arguments = (
        logits,
        bitmask,
        torch.full((3,), 0.8, device=device),
        torch.arange(3, device=device),
    )
    compiled = torch.compile(step, fullgraph=True)(*arguments)
    assert isinstance(compiled, maskops.Sampled)
    assert all(map(torch.equal, compiled, step(*arguments)))


def test_draws_without_a_seed_follow_manual_seed(device):
    def step(logits):
        return torch.stack([maskops.masked_sample(logits, top_p=0.9) for _ in range(2)])

    logits, draws = torch.zeros(8, 999, device=device), []
    compiled = torch.compile(step, fullgraph=True)
    compiled(logits)
    for function, seed in ((step, 1), (step, 1), (compiled, 1), (compiled, 2)):
        torch.manual_seed(seed)
        draws.append(function(logits).tolist())
    assert draws[0] == draws[1] == draws[2] != draws[3]
    assert draws[0][0] != draws[0][1]


def test_the_call_that_returns_new_logits(device):
    logits, bitmask = torch.randn(1, 100, device=device).expand(3, -1), random_bitmask(3, 100)
    before, compiled = logits.clone(), torch.compile(maskops.apply_token_bitmask, fullgraph=True)
    for call in (maskops.apply_token_bitmask, compiled):
        assert torch.equal(call(logits, bitmask), masked(before, bitmask))
    on_host = maskops.apply_token_bitmask(logits.cpu().numpy(), bitmask, indices=[1])
    assert torch.from_numpy(on_host).isinf().any(1).tolist() == [False, True, False]
    assert torch.equal(logits, before)


def test_dynamo_never_compiles_pieces_of_the_eager_path(device):
    """It would, once an error while tracing has made it give up on the public call."""
    code = f"""
        import torch, maskops
        from maskops.ops import torch_ops

        def untraceable(*arguments):
            raise TypeError

        torch_ops.sample, traced = untraceable, []
        torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: traced.append(code))
        step = torch.compile(lambda x, m: maskops.masked_argmax(x * 2, m), backend="eager")
        ids = step(torch.arange(64.0, device="{device}")[None], torch.tensor([[6, 0]]).int())
        print(ids.item(), [code.co_name for code in traced if "maskops" in code.co_filename])
    """
    assert run_python(code) == "2 []"
