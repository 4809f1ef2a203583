"""Every GPU kernel compiles for real targets, with no GPU, and keeps its 16-byte accesses."""

from itertools import product

import pytest
from support import needs, run_python

from maskops.backends.cuda_cupy.backend import BACKEND, compiler_options, source
from maskops.backends.gpu.backend import Variant


@needs("numba_cuda")  # It brings NVRTC's bindings.
@pytest.mark.parametrize("itemsize", [2, 4, 8])
def test_the_cuda_source_compiles_with_no_headers(itemsize):
    from cuda.bindings import nvrtc

    for tile, variant in product(BACKEND.mask_tiles, Variant):
        _, program = nvrtc.nvrtcCreateProgram(source().encode(), b"mask.cu", 0, [], [])
        options = [
            text.encode()
            for text in (*compiler_options(itemsize, tile, variant), "-arch=compute_75")
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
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
        from maskops import SAMPLING_FEATURES
        from maskops.backends.arguments import size_of
        from maskops.backends.triton import launch
        from maskops.backends.triton.backend import BACKEND
        from maskops.contract.options import Options
        from maskops.contract.spec import describe

        def load(device, function, record, *limits, **constants):
            kernel = launch.compile_for(GPUTarget{target}, function, record, *limits, **constants)
            assembly = kernel.asm["{assembly}"]
            assert kernel.metadata.num_warps * {target[2]} <= 1024
            if constants.get("BLENDS") or "summarise" in kernel.name or constants.get("FILTERS"):
                assert "{wide_load}" in assembly, (function, constants)
            if "{assembly}" == "ptx":
                assert 0 <= launch.argument_bytes(assembly) - size_of(record) <= 32
            print(kernel.name)

        launch.load = load
        launch.overlaps_launches = lambda device: {target[0] == "cuda"}
        for dtype in ("f2", "f4", "f8"):
            arrays = numpy.zeros((2, 56 if dtype == "f4" else 64), dtype), numpy.zeros((2, 2), "i4")
            spec = describe(*arrays, Options(indices=[0]))
            for tile in BACKEND.tiles("mask")[: None if dtype == "f2" else 2]:
                BACKEND.prepare_mask(spec, tile)
            features = SAMPLING_FEATURES if dtype == "f2" else frozenset(["argmax"])
            spec = describe(*arrays, Options(vocab_offset=1), features)
            BACKEND.prepare_choose(spec, BACKEND.tiles("choose")[0])
    """
    kernels = {"mask_logits", "merge_masks", "summarise_groups", "draw_tokens", "write_logprobs"}
    assert set(run_python(code).split()) == kernels


@needs("numba_cuda")
def test_the_numba_kernel_compiles():
    code = """
        from maskops.backends.numba_cuda.backend import BACKEND, compile_to_ptx
        for itemsize, tile in zip((2, 4, 8), BACKEND.mask_tiles):
            print("st.global.v4" in compile_to_ptx(80, itemsize, tile, itemsize == 4))
    """
    assert run_python(code).split() == ["True"] * 3


@needs("triton")
def test_triton_compiles_where_its_cache_cannot_be_written():
    code = """
        from triton.backends.compiler import GPUTarget
        from maskops.backends.triton import launch
        from maskops.backends.triton.sampler.merge import MergeArguments, merge_masks
        target = GPUTarget("cuda", 90, 32)
        print(launch.compile_for(target, merge_masks, MergeArguments, 4, None).name)
    """
    assert run_python(code, TRITON_CACHE_DIR="/proc/unwritable") == "merge_masks"
