import pytest
import torch

from maskops.testing import ConformanceSuite

needs = pytest.mark.needs
HAS_GPU = torch.cuda.is_available()
GPU = "hip" if torch.version.hip else "cuda"


class TestNumpy(ConformanceSuite):
    backend = "cpu-numpy"


class TestNumpyOnTensors(ConformanceSuite):
    backend, library = "cpu-numpy", "torch"


@needs("numba")
class TestNumba(ConformanceSuite):
    backend = "cpu-numba"


@needs("numba")
class TestNumbaOnTensors(ConformanceSuite):
    backend, library = "cpu-numba", "torch"


class TestTorchCompileOnTheHost(ConformanceSuite):
    backend, library = "torch-compile", "torch"


@pytest.mark.skipif(HAS_GPU, reason="the GPU runs the real kernel")
class Emulated(ConformanceSuite):
    emulated = True


@needs("triton")
@pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")
class TestTritonInterpreted(Emulated):
    backend, examples = "triton", 60

    @pytest.fixture(autouse=True)
    def _quick_reductions(self, monkeypatch):
        """The interpreter would call this kernel function from Python for each element."""
        from triton.runtime.interpreter import ReduceOps

        from maskops.backends.triton.sampler.rows import larger

        generic = ReduceOps.generic_reduce

        def reduce(self, tensors):
            if self.combine_fn is not larger:
                return generic(self, tensors)
            return self.to_tensor(tensors[0].handle.data.max(self.axis), tensors[0].dtype)

        monkeypatch.setattr(ReduceOps, "generic_reduce", reduce)


@needs("numba_cuda")
class TestNumbaCudaSimulated(Emulated):
    backend, examples = "numba-cuda", 15
    # Each simulated thread is a Python thread, and choosing adds no kernel of this backend's own.
    test_draws_fit_the_softmax_over_a_large_vocabulary = test_choosing_in_a_known_trap = None
    test_seeds = test_each_row_has_its_own_temperature = test_filtered_draws_fit = None
    test_mixed_settings_match_the_reference = test_a_seeded_row_draws_the_same_anywhere = None
    test_steps_of_one_seed_are_independent = None


@needs("gpu")
class OnGpu(ConformanceSuite):
    library, device = "torch", GPU


@needs("triton")
class TestTriton(OnGpu):
    backend = "triton"


@needs("triton", "cupy")
class TestTritonOnCupyArrays(OnGpu):
    backend, library = "triton", "cupy"


@needs("cupy")
class TestCupy(OnGpu):
    backend = "cuda-cupy"


@needs("cupy")
class TestCupyOnCupyArrays(OnGpu):
    backend, library = "cuda-cupy", "cupy"


@needs("numba_cuda")
class TestNumbaCuda(OnGpu):
    backend = "numba-cuda"


class TestTorchCompile(OnGpu):
    backend = "torch-compile"
