import contextlib
import warnings

import numpy as np
import pytest
import torch
from support import DEVICES, Delegate, masked, needs, random_bitmask, use_table

import maskops
from maskops.dispatch import caches, registry
from maskops.runtime.process import CACHE_SIZE

pytestmark = pytest.mark.usefixtures("clean_registry")


def chosen(rows=2, width=64, **options):
    return maskops.explain(torch.zeros(rows, width), random_bitmask(rows, width), **options).backend


@needs("numba")
def test_the_argument_beats_the_variable_which_beats_the_table(monkeypatch):
    assert chosen() == "cpu-numba"
    monkeypatch.setenv("MASKOPS_BACKEND", " CPU_NumPy ")
    assert chosen() == "cpu-numpy"
    assert chosen(backend="auto") == chosen(backend="cpu-numba") == "cpu-numba"
    monkeypatch.setenv("MASKOPS_BACKEND", "")
    assert chosen() == "cpu-numba"
    monkeypatch.setenv("MASKOPS_BACKEND", "nonsense")
    with pytest.raises(ValueError, match=r"MASKOPS_BACKEND is 'nonsense'.*triton, cuda-cupy"):
        chosen()


def test_a_repeated_call_notices_the_variable_and_gradients(monkeypatch):
    backend, bitmask = Delegate(), random_bitmask(1, 64)
    maskops.register_backend("counting", backend)
    for variable, calls in (("", 0), ("", 0), ("counting", 2), ("counting", 3), ("", 3)):
        monkeypatch.setenv("MASKOPS_BACKEND", variable)
        maskops.apply_token_bitmask_inplace(torch.zeros(1, 64), bitmask)
        assert backend.calls == calls
    logits = torch.zeros(1, 64, requires_grad=True) + 1
    with torch.no_grad():
        maskops.apply_token_bitmask_inplace(logits, bitmask)
    maskops.apply_token_bitmask_inplace(logits, bitmask)
    assert logits.grad_fn.name().startswith("MaskedFill")


@needs("numba")
def test_xgrammars_names_lead_to_the_nearest_backend():
    assert chosen(backend="cpu") == "cpu-numba"
    assert chosen(width=32, backend="torch_compile") == "torch-compile"
    assert chosen(width=32, backend="torch_native") == "torch-compile"


def test_a_named_backend_that_cannot_run_never_switches(monkeypatch):
    logits = np.zeros(32, np.float32)
    with pytest.raises(maskops.BackendError, match="needs logits that are a torch tensor"):
        maskops.apply_token_bitmask_inplace(logits, np.zeros(1, np.int32), backend="torch-compile")
    monkeypatch.setattr(registry.BUILT_IN["cuda-cupy"], "missing", lambda: ["cupy"])
    with pytest.raises(maskops.BackendError, match=r"pip install .maskops-kernels\[cuda-cupy\]"):
        maskops.apply_token_bitmask_inplace(logits, np.zeros(1, np.int32), backend="cuda-cupy")
    assert not logits.any()


def test_auto_passes_silently_over_what_is_not_installed(monkeypatch):
    monkeypatch.setattr(registry.BUILT_IN["cpu-numba"], "missing", lambda: ["numba"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert chosen() == "cpu-numpy"


class FailsToCompile(Delegate):
    def prepare_mask(self, spec, tile):
        raise OSError("no C compiler")


class MasksNothing(Delegate):
    def prepare_mask(self, spec, tile):
        return lambda *arguments: None


@pytest.mark.parametrize(
    ("backend", "reason"), [(FailsToCompile, "no C compiler"), (MasksNothing, "wrong answer")]
)
def test_auto_survives_a_broken_backend_and_says_so_once(backend, reason, monkeypatch, tmp_path):
    maskops.register_backend("broken", backend)
    use_table(monkeypatch, tmp_path / "t.json", {(1, "unknown"): ["broken", "cpu-numpy"]})
    with pytest.warns(RuntimeWarning, match=f"broken.*{reason}") as caught:  # noqa: PT031
        for rows, dtype in ((1, torch.float32), (9, torch.float16)):
            logits, bitmask = torch.zeros(rows, 64, dtype=dtype), random_bitmask(rows, 64)
            maskops.apply_token_bitmask_inplace(logits, bitmask)
            assert torch.equal(logits, masked(torch.zeros_like(logits), bitmask))
    assert len(caught) == 1
    with pytest.raises(maskops.BackendError, match=reason):
        chosen(backend="broken")
    assert "broken" not in maskops.available_backends()


@pytest.mark.parametrize("error", [OSError, TimeoutError, KeyboardInterrupt])
@pytest.mark.filterwarnings("ignore:maskops. passing over")
def test_a_passing_failure_is_not_held_against_a_backend(error, monkeypatch, tmp_path):
    class FailsOnce(Delegate):
        def prepare_mask(self, spec, tile):
            if not self.preparations:
                self.preparations += 1
                raise error
            return super().prepare_mask(spec, tile)

    maskops.register_backend("flaky", FailsOnce)
    use_table(monkeypatch, tmp_path / "t.json", {(1, "unknown"): ["flaky", "cpu-numpy"]})
    with contextlib.suppress(KeyboardInterrupt):
        assert chosen() == "cpu-numpy"
    assert chosen() == "flaky"


@pytest.mark.filterwarnings("ignore:maskops. passing over")
def test_one_shape_that_fails_costs_that_shape_alone_and_is_rarely_retried(monkeypatch, tmp_path):
    attempts = []

    class FailsAt640(Delegate):
        def prepare_mask(self, spec, tile):
            if spec.columns == 640:
                attempts.append(spec)
                raise ValueError("no such shape")
            return super().prepare_mask(spec, tile)

    maskops.register_backend("picky", FailsAt640)
    use_table(monkeypatch, tmp_path / "t.json", {(1, "unknown"): ["picky", "cpu-numpy"]})
    assert {chosen(width=640) for _ in range(50)} == {"cpu-numpy"}
    assert 1 < len(attempts) < 5
    assert chosen(width=64) == "picky"


def test_a_backend_that_does_not_import_gets_advice(monkeypatch):
    entry = registry.Entry("cpu-numba", lambda: np.a_function_that_has_gone, ("numpy",))
    monkeypatch.setitem(registry.BUILT_IN, "cpu-numba", entry)
    with pytest.raises(maskops.BackendError, match=r"has_gone.*maskops-kernels\[cpu-numba\]"):
        chosen(backend="cpu-numba")
    with pytest.warns(RuntimeWarning, match="passing over the backend cpu-numba"):
        assert chosen() == "cpu-numpy"


def test_a_plugin_samples_only_with_what_it_declares():
    class Undeclared(Delegate):
        def prepare_choose(self, spec, tile):
            def greedy(logits, bitmask, selection, sampling):
                chose.append(spec.sampling)
                return masked(logits, bitmask).argmax(1)

            return greedy

    class Greedy(Undeclared):
        fuses = frozenset({"argmax"})

    logits, bitmask, chose = torch.zeros(200, 64), maskops.allocate_token_bitmask(200, 64), []
    for name, backend in (("undeclared", Undeclared), ("greedy", Greedy)):
        maskops.register_backend(name, backend)
        assert set(maskops.masked_sample(logits, bitmask, top_k=3, backend=name).tolist()) == {
            0,
            1,
            2,
        }
        assert not chose
        assert not maskops.masked_argmax(logits, bitmask, backend=name).any()
    assert set(chose) == {Greedy.fuses}


def test_a_failure_on_the_users_logits_is_not_retried(monkeypatch, tmp_path):
    class FailsLater(Delegate):
        def prepare_mask(self, spec, tile):
            return super().prepare_mask(spec, tile) if spec.columns != 640 else lambda *_: 1 / 0

    maskops.register_backend("flaky", FailsLater)
    use_table(monkeypatch, tmp_path / "t.json", {(1, "unknown"): ["flaky", "cpu-numpy"]})
    logits = torch.zeros(1, 640)
    with pytest.raises(ZeroDivisionError):
        maskops.apply_token_bitmask_inplace(logits, random_bitmask(1, 640))
    assert not logits.any()


def test_the_table_is_read_by_batch_and_hint(monkeypatch, tmp_path):
    for name in ("small", "large", "sparse"):
        maskops.register_backend(name, Delegate)
    rankings = {
        (1, "unknown"): ["small"],
        (64, "unknown"): ["large", "sparse"],
        (64, "few"): ["sparse", "large"],
    }
    use_table(monkeypatch, tmp_path / "t.json", rankings)
    assert chosen(2, 128_000) == chosen(64, 4000) == "small"
    assert chosen(40, 128_000) == "large"
    assert chosen(40, 128_000, indices=[3]) == "small"
    assert chosen(40, 128_000, masked_count=10) == "sparse"
    assert chosen(40, 128_000, masked_count=64_000) == "large"


def test_far_from_the_tuned_batches_the_shipped_table_holds(monkeypatch, tmp_path):
    maskops.register_backend("tuned", Delegate)
    use_table(monkeypatch, tmp_path / "t.json", {(batch, "unknown"): ["tuned"] for batch in (1, 8)})
    assert chosen(3, 128_000) == chosen(12, 128_000) == "tuned" != chosen(64, 128_000)


def test_the_usual_vocabularies_reach_the_cell_of_their_batch(monkeypatch, tmp_path):
    batches = (4, 8, 16)
    for batch in batches:
        maskops.register_backend(f"batch-{batch}", Delegate)
    use_table(monkeypatch, tmp_path / "t.json", {(b, "unknown"): [f"batch-{b}"] for b in batches})
    assert {chosen(8, vocab) for vocab in (100_352, 128_000, 131_072, 151_936)} == {"batch-8"}


def test_a_changing_batch_shares_plans_and_the_cache_is_bounded():
    backend = Delegate()
    maskops.register_backend("counting", backend)
    for rows in range(1, 300):
        chosen(rows, backend="counting")
    assert backend.preparations < 12
    for width in range(1, CACHE_SIZE + 50):
        chosen(1, width, backend="counting")
    assert 0 < len(caches.plans) <= CACHE_SIZE


@pytest.mark.parametrize("device", DEVICES)
def test_explain_writes_nothing_and_accounts_for_every_backend(device):
    logits = torch.zeros(2, 64, device=device)
    explanation = maskops.explain(logits, random_bitmask(2, 64))
    assert not logits.any()
    assert {explanation.backend, *explanation.others} == set(registry.BUILT_IN)
    assert explanation.backend in maskops.available_backends()
    assert "cell: mask, 4-byte logits, batch 1, masked count unknown" in str(explanation)
    assert "not torch-compile: ranked lower" in str(explanation)


@needs("gpu", "triton")
def test_choosing_on_a_gpu_takes_the_fused_kernel():
    logits = torch.zeros(2, 64, device="cuda")
    assert maskops.explain(logits, random_bitmask(2, 64), operation="choose").backend == "triton"


@pytest.mark.parametrize(
    ("name", "backend", "error"),
    [("triton", Delegate, ValueError), ("Auto", Delegate, ValueError), ("mine", print, TypeError)],
)
def test_bad_registrations(name, backend, error):
    with pytest.raises(error, match="expected"):
        maskops.register_backend(name, backend)


def test_registering_a_name_again_replaces_the_backend():
    for backend in (Delegate(), Delegate()):
        maskops.register_backend("My_Kernel", backend)
        logits = torch.zeros(1, 64)
        maskops.apply_token_bitmask_inplace(logits, random_bitmask(1, 64), backend="my-kernel")
        assert backend.calls == 2  # The scratch check, then the logits.
