"""Loads and stores at integer addresses for numba's CUDA target, which has no 16-byte access.

Each function has two forms: LLVM IR for the GPU, and ctypes for numba's simulator.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cuda

IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
_GLOBAL_MEMORY = 1
_I32 = ir.IntType(32)

if not IS_SIMULATED:
    from numba.cuda import types
    from numba.cuda.extending import intrinsic


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer(_GLOBAL_MEMORY))


def integer_loader(name: str) -> Callable[[int], int]:
    if IS_SIMULATED:
        return lambda address: getattr(ctypes, f"c_{name}").from_address(int(address)).value
    kind = getattr(types, name)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(builder, arguments[0], ir.IntType(kind.bitwidth)))

    return intrinsic(lambda typing, address: (kind(types.int64), emit))


def logit_storer(itemsize: int) -> Callable[[int, int], None]:
    """Stores the low bytes of a 64-bit integer."""
    if IS_SIMULATED:
        return lambda address, bits: _write(address, int(bits), itemsize)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.IntType(8 * itemsize)
        builder.store(builder.trunc(arguments[1], kind), _pointer(builder, arguments[0], kind))

    return intrinsic(lambda typing, address, bits: (types.void(types.int64, types.int64), emit))


def pack_accessors() -> tuple[Callable[..., Any], Callable[..., None]]:
    """A load and a store of an aligned 16-byte pack, as four uint32."""
    if IS_SIMULATED:

        def store(address: int, *parts: int) -> None:
            for place, part in enumerate(parts):
                _write(address + 4 * place, int(part), 4)

        return lambda address: tuple((ctypes.c_uint32 * 4).from_address(int(address))), store

    vector, four = ir.VectorType(_I32, 4), types.UniTuple(types.uint32, 4)

    def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pack = builder.load(_pointer(builder, arguments[0], vector), align=16)
        parts = [builder.extract_element(pack, _I32(place)) for place in range(4)]
        return context.make_tuple(builder, four, parts)

    def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pack = vector(ir.Undefined)
        for place, part in enumerate(arguments[1:]):
            pack = builder.insert_element(pack, part, _I32(place))
        builder.store(pack, _pointer(builder, arguments[0], vector), align=16)

    return (
        intrinsic(lambda typing, address: (four(types.int64), emit_load)),
        intrinsic(lambda typing, address, x, y, z, w: (types.void(types.int64, *four), emit_store)),
    )


def _write(address: int, bits: int, size: int) -> None:
    ctypes.memmove(int(address), (bits % 256**size).to_bytes(size, "little"), size)
