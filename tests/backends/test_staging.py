"""Host inputs, streams, contexts and threads on a real GPU."""

import gc
import mmap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import (
    DRIVER_BACKENDS,
    GPU_BACKENDS,
    keep_busy,
    masked,
    needs,
    random_bitmask,
    run_python,
)

import maskops
from maskops import apply_token_bitmask_inplace as apply
from maskops.contract.options import Options
from maskops.contract.selection import select_rows
from maskops.contract.spec import describe

pytestmark = needs("gpu")
every_backend = pytest.mark.parametrize("backend", GPU_BACKENDS)
driver_backends = pytest.mark.parametrize("backend", DRIVER_BACKENDS)


def zeros(*shape):
    return torch.zeros(*shape, device="cuda")


@every_backend
@pytest.mark.parametrize("pinned", [False, True])
def test_host_buffers_may_be_overwritten_at_once(backend, pinned):
    steps = 2000
    logits, masks = zeros(steps, 3, 1024), random_bitmask(3 * steps, 1024).view(steps, 3, 32)
    buffer, rows = maskops.allocate_token_bitmask(3, 1024, pin_memory=pinned), torch.arange(3)
    rows = rows.pin_memory() if pinned else rows
    for step in range(steps):
        if step % 100 == 0:
            keep_busy(0.02)
        buffer[:], rows[:] = masks[step], torch.arange(3)
        apply(logits[step], buffer, indices=rows if step % 2 else None, backend=backend)
        buffer[:], rows[:] = 0, 0
    assert torch.equal(logits, masked(zeros(steps, 3, 1024), masks))


@every_backend
def test_a_pinned_bitmask_may_be_dropped_at_once(backend):
    steps = 2000
    logits, masks = zeros(steps, 1, 1024), random_bitmask(steps, 1024).view(steps, 1, 32)
    for step in range(steps):
        if step % 100 == 0:
            keep_busy(0.02)
        bitmask = masks[step].pin_memory()  # torch hands a dropped block straight out again.
        apply(
            logits[step],
            bitmask.numpy() if step % 2 else bitmask,
            non_blocking=True,
            backend=backend,
        )
    assert torch.equal(logits, masked(zeros(steps, 1, 1024), masks))


@driver_backends
def test_a_very_long_index_list_neither_waits_nor_goes_stale(backend):
    logits, bitmask, rows = zeros(20_000, 32), random_bitmask(20_000, 32).cuda(), range(20_000)
    apply(logits.clone(), bitmask, indices=rows, backend=backend)
    busy = keep_busy(0.5)
    for half in (rows[::2], rows[1::2]):
        apply(logits, bitmask, indices=half, backend=backend)
    assert not busy.query()
    assert torch.equal(logits, masked(zeros(20_000, 32), bitmask))


@driver_backends
def test_a_dropped_bitmask_is_let_go_once_read(backend):
    logits, bitmask = zeros(1, 64), random_bitmask(1, 64).pin_memory()
    apply(logits, bitmask, non_blocking=True, backend=backend)
    reference = weakref.ref(bitmask)
    for _ in range(12):
        bitmask = bitmask.clone().pin_memory()
        torch.cuda.synchronize()
        apply(logits, bitmask, non_blocking=True, backend=backend)
    gc.collect()
    assert reference() is None


@pytest.fixture(params=[1, 3])
def copying_threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@driver_backends
@pytest.mark.usefixtures("copying_threads")
@pytest.mark.parametrize("place", ["cuda", "pinned", "pageable", "numpy", "strided"])
@pytest.mark.parametrize("width", [128_256, 999])
def test_short_and_long_lists(backend, place, width):
    words = random_bitmask(130, 128_256)
    bitmask = {
        "cuda": words.cuda,
        "pinned": words.pin_memory,
        "pageable": words.clone,
        "numpy": lambda: words.numpy().view("u4")[::-1].copy()[::-1],
        "strided": lambda: words.T.contiguous().T,
    }[place]()
    for rows, mask_rows in [
        ([77], [5]),
        ([129, 0], None),
        ([0, 1, 63], None),
        ([0, 1, 64], None),
        ([9, 3, 120, 6], None),
        ([row for row in range(66, 130) if row % 3], None),
        ([8, 2, 4], [3, 0, 1]),
        ([2, 4, 8], [0, 1, 2]),
        (list(range(129, 30, -1)), None),
        (list(range(33)), list(range(40, 73))),
    ]:
        logits, expected = zeros(130, width), zeros(130, width)
        options = {"indices": rows, "bitmask_indices": mask_rows, "non_blocking": True}
        apply(logits, bitmask, backend=backend, **options)
        expected[rows] = masked(expected[rows], words[mask_rows or rows])
        assert torch.equal(logits, expected), rows


@every_backend
@pytest.mark.usefixtures("copying_threads")
@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"non_blocking": True},
        {"vocab_offset": 999},
        {"indices": range(199, 0, -2)},
        {"indices": range(0, 200, 3), "vocab_offset": 999},
        {"bitmask_indices": [row * 7 % 90 - 1 for row in range(200)]},
    ],
)
def test_large_host_bitmasks(backend, is_busy, pinned, options):
    bitmask, logits, expected = (
        random_bitmask(200, 128_256),
        zeros(200, 100_001),
        zeros(200, 100_001),
    )
    apply(expected, bitmask.cuda(), backend=backend, **options)
    best = maskops.masked_argmax(expected, vocab_offset=options.get("vocab_offset", 0))
    bitmask = bitmask.pin_memory() if pinned else bitmask
    torch.cuda.synchronize()
    if is_busy:
        keep_busy(0.02)
    ids = maskops.masked_argmax(logits, bitmask, backend=backend, **options)
    if not is_busy:
        torch.cuda.synchronize()
    apply(logits, bitmask, backend=backend, **options)
    if not (pinned and options.get("non_blocking")):
        bitmask.zero_()
    assert torch.equal(logits, expected)
    assert torch.equal(ids, best)


@every_backend
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_stream(backend):
    logits, bitmask = zeros(64, 128_000), random_bitmask(64, 128_000)
    on_gpu, pinned, rows = bitmask.cuda(), bitmask.pin_memory(), torch.arange(64, device="cuda")
    calls = [
        partial(call, logits, mask, backend=backend, **options)
        for call in (
            apply,
            maskops.masked_argmax,
            partial(maskops.masked_sample, temperature=[1.0] * 64, top_k=[5] * 64, logprobs=2),
        )
        for mask, options in [
            (on_gpu, {}),
            (on_gpu, {"indices": rows, "bitmask_indices": rows}),
            (bitmask, {"indices": [1, 5, 6]}),
            (pinned, {}),
            (pinned, {"non_blocking": True}),
        ]
    ]
    for call in calls:
        call()
    torch.cuda.synchronize()
    busy = keep_busy(1.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls[
            : None if backend == "triton" else 10
        ]:  # More would fill the GPU's queue.
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


def test_the_first_call_passes_sync_debug_mode_and_a_cold_capture_is_refused():
    code = """
        import warnings, pytest, torch, maskops
        logits, bitmask = torch.zeros(64).cuda(), torch.zeros(2).int().cuda()
        with pytest.raises(RuntimeError, match="warmup"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            maskops.apply_token_bitmask_inplace(logits, bitmask)
        torch.cuda.set_sync_debug_mode("error")
        warnings.filterwarnings("error", "maskops")
        maskops.apply_token_bitmask_inplace(logits, bitmask)
        torch.cuda.set_sync_debug_mode("default")
        print(int(logits.isinf().sum()))
    """
    assert run_python(code) == "64"


@every_backend
def test_a_warm_call_on_device_inputs_allocates_nothing(backend):
    logits, bitmask = zeros(64, 128_000), random_bitmask(64, 128_000).cuda()
    apply(logits, bitmask, backend=backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    apply(logits, bitmask, backend=backend)
    assert torch.cuda.max_memory_allocated() == before


@every_backend
def test_eight_threads_on_side_streams(backend):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            bitmask, logits = random_bitmask(50, 4096, seed), zeros(50, 4096)
            on_gpu = bitmask.cuda()
            keep_busy(0.01)
            logits.fill_(seed)  # A kernel on another stream would run before this.
            for row in range(50):
                apply(logits[row], (on_gpu if row % 2 else bitmask)[row], backend=backend)
            assert torch.equal(logits, masked(zeros(50, 4096) + seed, bitmask))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(24)))


@needs("cupy")
@driver_backends
def test_cupys_streams_and_mixed_libraries(backend):
    import cupy

    bitmask = random_bitmask(4, 1000)
    expected = masked(torch.ones(4, 1000), bitmask)
    for mask in (bitmask, bitmask.cuda(), cupy.asarray(bitmask.numpy())):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            logits = cupy.zeros((4, 1000), "float32")
            apply(logits, mask, backend=backend)
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                keep_busy(0.05)
            logits.fill(1)
            apply(logits, mask, backend=backend)
            assert (logits.get() == expected.numpy()).all()


@needs("cupy")
@every_backend
def test_cupy_arguments_with_torch_logits(backend):
    import cupy

    bitmask, logits = random_bitmask(4, 1000), zeros(4, 1000)
    arguments = {"bitmask": cupy.asarray(bitmask.numpy())[::-1], "indices": cupy.arange(4)}
    apply(logits, **arguments, backend=backend)
    assert torch.equal(logits, masked(zeros(4, 1000), bitmask.flip(0)))
    ids = maskops.masked_sample(logits, **arguments, temperature=cupy.zeros(4), backend=backend)
    assert torch.equal(ids, logits.argmax(1))


@driver_backends
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_another_context_is_current(backend, place):
    """What a call meets when another GPU is current, on a machine that has only one."""
    from ctypes import c_void_p

    from maskops.runtime import cuda_driver as driver

    logits, bitmask = zeros(2, 1000), random_bitmask(2, 1000).to(place)
    apply(logits.clone(), bitmask, backend=backend)
    other = driver.create("cuCtxCreate_v2", 0, 0)
    try:
        apply(logits, bitmask, backend=backend)
        assert driver.create("cuCtxGetCurrent").value == other.value
    finally:
        driver.call("cuCtxDestroy_v2", c_void_p(other.value))
    assert torch.equal(logits, masked(zeros(2, 1000), bitmask))


@every_backend
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_logits_on_a_gpu_that_is_not_current(backend):
    bitmask = random_bitmask(2, 1000)
    for mask in (bitmask, bitmask.to("cuda:1")):
        logits = torch.zeros(2, 1000, device="cuda:1")
        apply(logits, mask, backend=backend)
        assert torch.cuda.current_device() == 0
        assert torch.equal(logits.cpu(), masked(torch.zeros(2, 1000), bitmask))
    with pytest.raises(ValueError, match="bitmask is on"):
        apply(logits, bitmask.cuda(), backend=backend)


@needs("triton")
def test_the_route_that_amd_gpus_take():
    from maskops.backends.triton import launch
    from maskops.backends.triton.backend import BACKEND

    logits, bitmask = zeros(3, 1000), random_bitmask(3, 1000)
    spec = describe(logits, bitmask, Options(indices=[2, 0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "load", launch.through_triton_launcher)
        patch.setattr("maskops.backends.staging.pinned_bytes_from", lambda address: 0)
        mask = BACKEND.prepare_mask(spec, BACKEND.tiles("mask")[0])
    mask(logits, bitmask, select_rows([2, 0], None, 3, 3))
    bitmask[1] = -1
    assert torch.equal(logits, masked(zeros(3, 1000), bitmask))


@pytest.mark.parametrize("source", ["pinned", "pageable"])
def test_the_upload_runs_beside_queued_work(source):
    """The bitmask is on the GPU while the stream is still busy, so changing it then is harmless."""
    logits, words = zeros(64, 128_000), random_bitmask(64, 128_000)
    bitmask = words.pin_memory() if source == "pinned" else words.clone()
    keep_busy(0.01)
    apply(logits.clone(), bitmask, non_blocking=True)
    torch.cuda.synchronize()
    busy = keep_busy(0.5)
    apply(logits, bitmask, non_blocking=True)
    time.sleep(0.1)
    bitmask.zero_()
    assert not busy.query()
    assert torch.equal(logits, masked(zeros(64, 128_000), words))


def test_staging_memory_is_given_back():
    logits, bitmask = zeros(256, 128_000), random_bitmask(256, 128_000)
    apply(logits, bitmask)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    keep_busy(0.2)
    for _ in range(20):
        apply(logits, bitmask)
    assert torch.cuda.memory_reserved() > before
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_under_a_green_context():
    code = """
        import torch, maskops
        from torch.cuda.green_contexts import GreenContext
        logits = torch.zeros(200, 32_000, device="cuda")
        bitmask = torch.ones(200, 1000, dtype=torch.int32)
        maskops.apply_token_bitmask_inplace(logits, bitmask)
        context = GreenContext.create(num_sms=16, device_id=0)
        context.set_context()
        for rows, words, options in (
            (1, bitmask, {}), (200, bitmask, {}),
            (200, bitmask.pin_memory(), {"non_blocking": True}),
            (200, bitmask.cuda(), {"indices": range(200)}),
        ):
            torch.cuda._sleep(10**8)
            logits.fill_(1)
            maskops.apply_token_bitmask_inplace(logits[:rows], words[:rows], **options)
            print(int(logits[:rows].isfinite().sum()) // rows)
        context.pop_context()
    """
    assert run_python(code).split() == ["1000"] * 4


def test_first_and_warm_calls_beside_another_threads_capture():
    code = """
        import threading, warnings, torch, maskops
        warnings.filterwarnings("error", "maskops")
        logits, counter = torch.zeros(3, 64, 32_000, device="cuda"), torch.zeros(1, device="cuda")
        bitmask, ids = torch.ones(64, 1000, dtype=torch.int32), []
        pinned, stream = bitmask.pin_memory(), torch.cuda.Stream()
        def call():
            with torch.cuda.stream(stream):
                maskops.apply_token_bitmask_inplace(logits[0], bitmask)
                maskops.apply_token_bitmask_inplace(logits[1], pinned, non_blocking=True)
                maskops.apply_token_bitmask_inplace(logits[2], bitmask, indices=range(64))
        for _ in range(2):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                counter += 1
                thread = threading.Thread(target=call)
                thread.start()
                thread.join()
            graph.replay()
            torch.cuda.synchronize()
            print(int(logits.isfinite().sum()) // 192, int(counter))
            logits.zero_()
    """
    assert run_python(code).split() == ["1000", "1", "1000", "2"]


def test_uploads_come_out_of_torchs_own_cache():
    """So they work when that cache holds the whole GPU, where the driver has nothing to give."""
    code = """
        import torch, maskops
        logits, bitmask = torch.zeros(200, 32_000, device="cuda"), torch.ones(200, 1000).int()
        maskops.apply_token_bitmask_inplace(logits.clone(), bitmask, indices=[0, 1, 199])
        maskops.apply_token_bitmask_inplace(logits.clone(), bitmask, indices=range(200))
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
        share = torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)
        torch.cuda._sleep(10**8)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        maskops.apply_token_bitmask_inplace(logits, bitmask, indices=[0, 1, 199])
        maskops.apply_token_bitmask_inplace(logits, bitmask, indices=range(200))
        print(torch.cuda.memory_stats()["allocation.all.allocated"] > before)
        print(int(logits.isfinite().sum()) // 200)
    """
    assert run_python(code).split() == ["True", "1000"]


@needs("cupy")
@every_backend
def test_temporary_cupy_arguments_outlive_the_call(backend):
    import cupy

    bitmask, logits = random_bitmask(4, 1000), torch.randn(4, 1000, device="cuda")
    expected = masked(logits, bitmask)

    def call():
        options = {"indices": cupy.arange(4), "backend": backend}
        ids = maskops.masked_sample(
            logits, cupy.asarray(bitmask.numpy()), temperature=cupy.zeros(4), **options
        )
        apply(logits, cupy.asarray(bitmask.numpy()), **options)
        return ids

    call()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(0.2)
        ids = call()
        reusers = [cupy.full(size, 3, "int32") for size in (8, 8, 8, 128, 128, 128)]
    torch.cuda.synchronize()
    assert torch.equal(logits, expected)
    assert torch.equal(ids, expected.argmax(1))
    assert all(int(array[0]) == 3 for array in reusers)


def test_two_threads_on_per_thread_default_streams():
    def work(seed):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):  # CU_STREAM_PER_THREAD
            logits, masks = zeros(200, 1024), random_bitmask(200, 1024, seed)
            keep_busy(0.3 * seed)
            for row in range(200):
                apply(logits[row], masks[row].pin_memory(), non_blocking=True)
            assert torch.equal(logits, masked(zeros(200, 1024), masks))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_bitmask_that_is_only_partly_pinned(is_busy):
    words = random_bitmask(64, 128_000)
    bitmask = torch.frombuffer(mmap.mmap(-1, words.nbytes), dtype=torch.int32).view(64, -1)
    bitmask.copy_(words)
    runtime, logits = torch.cuda.cudart(), zeros(64, 128_000)
    assert runtime.cudaHostRegister(bitmask.data_ptr(), 4096, 0) == runtime.cudaError.success
    try:
        keep_busy(0.05) if is_busy else torch.cuda.synchronize()
        apply(logits, bitmask, non_blocking=True)
        assert torch.equal(logits, masked(zeros(64, 128_000), words))
    finally:
        runtime.cudaHostUnregister(bitmask.data_ptr())
