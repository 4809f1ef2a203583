"""Imports, forks, threads, missing compilers and memory, mostly in processes of their own."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import DEVICES, masked, needs, random_bitmask, run_python

import maskops

HOST_BACKENDS = ["cpu-numpy", pytest.param("cpu-numba", marks=needs("numba"))]


def test_import_and_a_numpy_call_load_no_other_array_library():
    code = """
        import sys, numpy, maskops
        maskops.apply_token_bitmask_inplace(numpy.zeros(9), numpy.zeros(1, "i4"))
        print(sorted({"torch", "triton", "cupy", "numba", "tqdm"} & set(sys.modules)))
    """
    assert run_python(code, MASKOPS_BACKEND="cpu-numpy") == "[]"


@pytest.mark.parametrize("device", DEVICES)
def test_fork_after_import(device):
    code = f"""
        import os, torch, maskops
        if os.fork() == 0:
            logits = torch.zeros(64, device="{device}")
            maskops.apply_token_bitmask_inplace(logits, torch.tensor([0, -1], dtype=torch.int32))
            print(int(logits.isinf().sum()), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "32"


@needs("numba")
def test_large_batches_use_threads_before_and_after_a_fork():
    code = """
        import os, threading, numpy, maskops
        def report():
            logits = numpy.zeros((128, 128_000), "f4")
            maskops.apply_token_bitmask_inplace(logits, numpy.full((128, 4000), 1, "i4"))
            print(numpy.isinf(logits).sum() == 128 * 124_000, threading.active_count(), flush=True)
        report()
        if os.fork() == 0:
            report()
            os._exit(0)
        os.wait()
    """
    assert run_python(code, NUMBA_NUM_THREADS=2).split() == ["True", "2", "True", "2"]


@needs("numba")
def test_tensors_survive_a_fork_after_torchs_threads_have_run():
    code = """
        import os, signal, numpy, torch, maskops
        def report():
            logits, bitmask = numpy.zeros((128, 128_000), "f4"), numpy.full((128, 4000), 1, "i4")
            maskops.apply_token_bitmask_inplace(*map(torch.from_numpy, (logits, bitmask)))
            print(numpy.isinf(logits).sum() == 128 * 124_000, flush=True)
        torch.set_num_threads(2)
        report()
        if os.fork() == 0:
            signal.alarm(60)
            report()
            os._exit(0)
        os.wait()
    """
    assert run_python(code, NUMBA_NUM_THREADS=2).split() == ["True", "True"]


@needs("numba")
def test_numba_compiles_once_for_all_processes(tmp_path):
    code = """
        import numpy, maskops
        from maskops.backends.cpu_numba.backend import compiled, mask_rows, numba, sample_rows
        maskops.warmup(numpy.zeros(9, "f4"))
        print([compiled(kernel, numba.uint32).cache_hits for kernel in (mask_rows, sample_rows)])
    """
    assert [run_python(code, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)] == ["[0, 0]", "[1, 1]"]


@needs("numba")
@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 only"
)
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2"), ("generic", "")])
def test_the_vector_code_on_processors_with_fewer_instructions(name, features, tmp_path):
    code = """
        import sys, pytest
        tests = "tests/backends/test_conformance.py::TestNumba"
        sys.exit(pytest.main(["-q", tests, "-k", "random"]))
    """
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": tmp_path}
    assert "2 passed" in run_python(code, **settings)


def test_torch_compile_runs_eagerly_with_one_warning_where_no_compiler_works(tmp_path):
    code = """
        import warnings, torch, maskops
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for dtype in (torch.float32, torch.bfloat16):
                logits, bitmask = torch.zeros(2, 200, dtype=dtype), torch.ones(2, 7).int()
                maskops.apply_token_bitmask_inplace(logits, bitmask, backend="torch-compile")
                print(int(logits.isfinite().sum()))
        print(sum("running eagerly" in str(warning.message) for warning in caught))
    """
    output = run_python(code, CXX=tmp_path / "missing", TORCHINDUCTOR_CACHE_DIR=tmp_path)
    assert output.split() == ["14", "14", "1"]


@needs("gpu", "triton", "cupy")
def test_gpu_backends_need_no_compiler_on_the_path(tmp_path):
    code = """
        import torch, maskops
        for backend in ("triton", "cuda-cupy"):
            logits = torch.zeros(64, device="cuda")
            maskops.apply_token_bitmask_inplace(logits, torch.zeros(2).int(), backend=backend)
            print(int(logits.isinf().sum()))
    """
    nothing = dict.fromkeys(("PATH", "CC", "CUDA_PATH", "CUDA_HOME", "TRITON_CACHE_DIR"), tmp_path)
    assert run_python(code, **nothing).split() == ["64", "64"]


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_eight_threads_at_once(backend):
    def work(seed):
        for rows in (1, 40, 3):
            logits, bitmask = torch.randn(rows, 50_257), random_bitmask(rows, 50_257, seed)
            expected = masked(logits, bitmask)
            assert torch.equal(
                maskops.masked_argmax(logits, bitmask, backend=backend), expected.argmax(1)
            )
            maskops.apply_token_bitmask_inplace(logits, bitmask, backend=backend)
            assert torch.equal(logits, expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_scratch_memory_does_not_grow_with_the_batch(backend):
    logits, bitmask = np.zeros((256, 128_000), np.float32), random_bitmask(256, 128_000).numpy()
    maskops.apply_token_bitmask_inplace(logits, bitmask, backend=backend)
    tracemalloc.start()
    maskops.apply_token_bitmask_inplace(logits, bitmask, backend=backend)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (3e6 if backend == "cpu-numpy" else 5e4)


@pytest.mark.parametrize("backend", [*HOST_BACKENDS, "torch-compile"])
def test_skipped_rows_are_never_touched(backend):
    code = f"""
        import ctypes, mmap, numpy, torch, maskops
        def with_dead_middle_row(dtype):
            array = numpy.frombuffer(mmap.mmap(-1, 3 * 65536), dtype).reshape(3, -1)
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(array[1].ctypes.data), 65536, 0) == 0
            return torch.from_numpy(array)
        logits, bitmask = with_dead_middle_row("f4"), with_dead_middle_row("i4")
        for options in ({{"indices": [0, 2]}}, {{"bitmask_indices": [2, -1, 0]}}):
            maskops.apply_token_bitmask_inplace(logits, bitmask, backend="{backend}", **options)
        print(bool(logits[::2].isinf().all()))
    """
    assert run_python(code) == "True"


@pytest.mark.parametrize("device", DEVICES)
def test_100000_calls_of_changing_shape_leave_memory_flat(device):
    code = f"""
        import random, resource, torch, maskops
        logits = torch.zeros(32, 4096, device="{device}")
        bitmask = maskops.allocate_token_bitmask(32, 4096, pin_memory=True)
        maskops.warmup(logits)
        random.seed(0)
        def run(calls):
            for call in range(calls):
                rows, width = random.randint(1, 32), 1000 + random.randrange(100)
                maskops.apply_token_bitmask_inplace(
                    logits[:rows, :width], bitmask[:rows], non_blocking=call % 3 == 0,
                    indices=range(0, rows, 2) if call % 2 else None,
                )
                if logits.is_cuda and call % 8 == 0:
                    torch.cuda.synchronize()
            sizes = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]
            if logits.is_cuda:
                pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
                sizes += [torch.cuda.memory_reserved(), pinned]
            return sizes
        print(*(after - before for before, after in zip(run(20_000), run(100_000))))
    """
    growth = [int(size) for size in run_python(code).split()]
    assert len(growth) == (3 if device == "cuda" else 1)
    assert max(growth) < 4e6


@needs("numba")
def test_an_interrupt_leaves_no_thread_writing():
    code = """
        import signal, time, numpy, maskops
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        bitmask, interrupts = numpy.full((256, 4000), 0x5555_5555, "i4"), 0
        maskops.apply_token_bitmask_inplace(numpy.zeros((256, 128_000), "f4"), bitmask)
        for delay in range(1, 30, 2):
            logits, has_returned = numpy.zeros((256, 128_000), "f4"), False
            try:
                signal.setitimer(signal.ITIMER_REAL, delay / 1000)
                maskops.apply_token_bitmask_inplace(logits, bitmask)
                has_returned = True
                time.sleep(1)
            except KeyboardInterrupt:
                written = numpy.isinf(logits[:, 1]).sum()
                time.sleep(0.05)
                assert written == numpy.isinf(logits[:, 1]).sum()
                interrupts += written > 0 and not has_returned
            del logits
        print(interrupts > 0)
    """
    assert run_python(code, NUMBA_NUM_THREADS=4) == "True"


@needs("numba")
@pytest.mark.parametrize("delay", [0.02, 0.2, 1])
def test_a_fork_during_another_threads_first_call(delay, tmp_path):
    code = f"""
        import os, signal, threading, time, numpy, maskops
        def call():
            logits = numpy.zeros(64, "f4")
            maskops.apply_token_bitmask_inplace(logits, numpy.array([0, -1], "i4"))
            return numpy.isinf(logits).sum()
        threading.Thread(target=call).start()
        time.sleep({delay})
        if os.fork() == 0:
            signal.alarm(120)
            print(call(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "32"


@needs("numba")
def test_numba_runs_where_no_cache_can_be_written():
    code = """
        import warnings, numpy, maskops
        warnings.simplefilter("error")
        print(maskops.explain(numpy.zeros(64, "f4"), numpy.zeros(2, "i4")).backend)
    """
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator", "XDG_CACHE_HOME": "/proc/no"}
    assert run_python(code, **nowhere) == "cpu-numba"
