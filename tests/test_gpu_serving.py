"""Host inputs, streams, threads and graphs on a real GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import DRIVER_BACKENDS, GPU_BACKENDS, masked, needs, random_bitmask, run_python

import maskops
from maskops import apply_token_bitmask_inplace as apply

pytestmark = needs("gpu")
every_backend = pytest.mark.parametrize("backend", GPU_BACKENDS)
driver_backends = pytest.mark.parametrize("backend", DRIVER_BACKENDS)


def zeros(*shape):
    return torch.zeros(*shape, device="cuda")


def keep_busy(seconds):
    """Occupies the current stream, and gives an event that fires when that ends."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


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
    for _ in range(10_000):  # Earlier tests may have left a long line of slots ahead of ours.
        bitmask = bitmask.clone().pin_memory()
        apply(logits, bitmask, non_blocking=True, backend=backend)
        torch.cuda.synchronize()
        if reference() is None:
            break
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
def test_lists_that_travel_in_the_kernels_arguments(backend, place, width):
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
    bitmask = bitmask.pin_memory() if pinned else bitmask
    torch.cuda.synchronize()
    if is_busy:
        keep_busy(0.02)
    apply(logits, bitmask, backend=backend, **options)
    if not (pinned and options.get("non_blocking")):
        bitmask.zero_()
    assert torch.equal(logits, expected)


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
            partial(maskops.masked_sample, temperature=[1.0] * 64),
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

    from maskops.backends import cuda_driver as driver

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
    from maskops.backends import triton_launch
    from maskops.backends.triton_backend import BACKEND
    from maskops.backends.uploads import uploading_feed
    from maskops.layout import HOST
    from maskops.rows import select_rows
    from maskops.spec import describe

    logits, bitmask = zeros(3, 1000), random_bitmask(3, 1000)
    spec = describe(logits, bitmask, indices=HOST)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_launch, "load", triton_launch.through_triton_launcher)
        patch.setattr("maskops.backends.gpu_backend.feed_for", uploading_feed)
        mask = BACKEND.prepare_mask(spec, BACKEND.tiles("mask")[0])
    mask(logits, bitmask, select_rows([2, 0], None, 3, 3))
    bitmask[1] = -1
    assert torch.equal(logits, masked(zeros(3, 1000), bitmask))
