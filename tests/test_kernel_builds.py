"""Every GPU kernel compiles for real targets, with no GPU, and keeps its 16-byte accesses."""

from itertools import product

import pytest
from support import needs, run_python

from maskops.backends.cuda_cupy import BACKEND, SOURCE, compiler_options
from maskops.backends.gpu_backend import Form


@needs("numba_cuda")  # It brings NVRTC's bindings.
@pytest.mark.parametrize("itemsize", [2, 4, 8])
def test_the_cuda_source_compiles_with_no_headers(itemsize):
    from cuda.bindings import nvrtc

    for tile, form in product(BACKEND.mask_tiles, Form):
        _, program = nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"mask.cu", 0, [], [])
        options = [
            text.encode() for text in (*compiler_options(itemsize, tile, form), "-arch=compute_75")
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
        nvrtc.nvrtcGetPTX(program, ptx)
        assert b"st.global.v" in ptx


@needs("triton")
@pytest.mark.parametrize(
    ("target", "assembly", "wide_load"),
    [(("cuda", 90, 32), "ptx", "ld.global.v"), (("hip", "gfx942", 64), "amdgcn", "load_dwordx4")],
)
def test_the_triton_kernels_compile_within_the_thread_limit(target, assembly, wide_load):
    code = f"""
        import numpy
        from triton.backends.compiler import GPUTarget
        from maskops.backends import triton_launch
        from maskops.backends.triton_backend import BACKEND
        from maskops.layout import HOST
        from maskops.spec import describe

        def load(device, function, *limits, **constants):
            kernel = triton_launch.compile_for(GPUTarget{target}, function, *limits, **constants)
            assert kernel.metadata.num_warps * {target[2]} <= 1024
            if constants.get("BLENDS") or constants.get("WHOLE_PACKS"):
                assert "{wide_load}" in kernel.asm["{assembly}"], (function, constants)
            print(kernel.name)

        triton_launch.load = load
        triton_launch.overlaps_launches = lambda device: {target[0] == "cuda"}
        for dtype in ("f2", "f4", "f8"):
            logits = numpy.zeros((2, 56 if dtype == "f4" else 64), dtype)
            spec = describe(logits, numpy.zeros((2, 2), "i4"), indices=HOST)
            for tile in BACKEND.tiles("mask")[: None if dtype == "f2" else 2]:
                BACKEND.prepare_mask(spec, tile)
            BACKEND.prepare_choose(spec, BACKEND.tiles("choose")[0])
    """
    kernels = {"mask_logits", "merge_masks", "summarise_segments", "pick_tokens"}
    assert set(run_python(code).split()) == kernels


@needs("numba_cuda")
def test_the_numba_kernel_compiles():
    code = """
        from maskops.backends.numba_cuda_backend import BACKEND, compile_to_ptx
        for itemsize, tile in zip((2, 4, 8), BACKEND.mask_tiles):
            print("st.global.v4" in compile_to_ptx(80, itemsize, tile, itemsize == 4))
    """
    assert run_python(code).split() == ["True"] * 3


@needs("gpu", "numba_cuda")
def test_numba_cuda_under_numpy_2_5_is_a_reason_not_a_crash():
    code = """
        import numpy, torch, maskops
        vars(numpy).pop("row_stack", None)  # As NumPy 2.5 has.
        logits, bitmask = torch.zeros(64, device="cuda"), torch.zeros(2, dtype=torch.int32)
        try:
            maskops.apply_token_bitmask_inplace(logits, bitmask, backend="numba-cuda")
        except maskops.BackendError as error:
            assert "row_stack" in str(error) and "maskops-kernels[numba-cuda]" in str(error), error
            maskops.apply_token_bitmask_inplace(logits, bitmask)
        print(int(logits.isinf().sum()))
    """
    assert run_python(code) == "64"
