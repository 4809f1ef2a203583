"""Builds the CPU ops that vLLM needs for SmolLM2, from the csrc folder given, into its package.

vLLM's own build needs cmake, oneDNN and libnuma, and takes far longer.
"""

import importlib.util
import re
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SMALL_SOURCES = "utils block_table input_batch cpu_isa activation layernorm pos_encoding"
LARGE_SOURCES = "cpu_attn sampling_kernels topk_topp_exact"
HEAD_SIZE = 64
TORCH = Path(torch.__file__).parent
HAS_AVX512 = torch.cpu._is_avx512_supported()


def compile_source(source, folder, csrc, level):
    features = ["avx512f", "avx512vl", "avx512bw", "avx512dq"] if HAS_AVX512 else ["avx2"]
    macros = "NDEBUG VLLM_CPU_EXTENSION VLLM_NUMA_DISABLED VLLM_STANDALONE_CPU_MRV2"
    headers = [folder, csrc / "cpu", csrc, TORCH / "include", sysconfig.get_path("include")]
    headers.append(TORCH / "include/torch/csrc/api/include")
    command = ["g++", "-std=c++20", level, "-fPIC", "-fopenmp", "-w", "-DTORCH_EXTENSION_NAME=_C"]
    command += [f"-m{name}" for name in ("f16c", "fma", *features)]
    command += [f"-D{name}" for name in macros.split()] + [f"-I{path}" for path in headers]
    output = folder / f"{source.stem}.o"
    subprocess.run([*command, "-c", source, "-o", output], check=True)
    return output


def attention_header(csrc):
    generate = runpy.run_path(csrc / "cpu/generate_cpu_attn_dispatch.py")["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=[HEAD_SIZE], HEAD_DIMS_16=[])
    return generate()


def bindings_for(objects, csrc):
    """vLLM's registrations, less those of functions that were not compiled."""
    symbols = subprocess.check_output(["nm", "--demangle", *objects], text=True)
    defined = set(re.findall(r" T (?:\w+::)*(\w+)", symbols))

    def if_defined(statement):
        function = re.search(r"&(?:\w+::)*(\w+)\);$", statement[0])
        return statement[0] if not function or function[1] in defined else ""

    registration = r'  ops\.(?:def|impl)\((?:"(?:\\.|[^"\\])*"|[^";])*;'
    return re.sub(registration, if_defined, (csrc / "cpu/torch_bindings.cpp").read_text())


def build(csrc, folder):
    (folder / "cpu_attn_dispatch_generated.h").write_text(attention_header(csrc))
    joined, bindings = folder / "joined.cpp", folder / "bindings.cpp"
    joined.write_text("".join(f'#include "{name}.cpp"\n' for name in SMALL_SOURCES.split()))
    sources = [joined, *(csrc / f"cpu/{name}.cpp" for name in LARGE_SOURCES.split())]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda path: compile_source(path, folder, csrc, "-O2"), sources))
    bindings.write_text(bindings_for(objects, csrc))
    objects.append(compile_source(bindings, folder, csrc, "-O0"))

    name = "_C_AVX2"  # vLLM imports the library that is named for the processor.
    if HAS_AVX512:
        name = "_C" if torch.cpu._is_avx512_bf16_supported() else "_C_AVX512"
    library = Path(importlib.util.find_spec("vllm").origin).with_name(f"{name}.abi3.so")
    links = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch", "-fopenmp"]
    subprocess.run(["g++", "-shared", "-s", *objects, *links, "-o", library], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(sys.argv[1]).resolve(), Path(scratch))
