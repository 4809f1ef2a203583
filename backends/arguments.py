"""The one definition of what address-based kernels take.

Every field is a 64-bit integer, addresses too, and strides are in bytes. Triton and numba kernels
receive these records themselves, and the CUDA source gets structs that are written from them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import count
from typing import Any, NamedTuple, TypeAlias, get_args, get_type_hints

from maskops.arrays.library import Array, Layout
from maskops.contract.sampling import LOGPROBS_AFTER, Sampled, Sampling
from maskops.contract.selection import DeviceIndex, Selection
from maskops.contract.spec import Spec

LISTED_ITEMSIZE = 2
LISTED_ENTRIES = 64

Listed: TypeAlias = tuple[
    int, int, int, int, int, int, int, int, int, int, int, int, int, int, int, int
]
"""Short index lists, as `LISTED_ENTRIES` int16. Passing them here saves uploading them."""


class Vector(NamedTuple):
    """Integers or float32, one for each entry or row.

    With `itemsize` 0 there is no array: an index is absent, and a setting is the same for every
    row, with its bits as an int64 or float64 in `address`. With `LISTED_ITEMSIZE`, `address` is
    the place of the first entry in `MaskArguments.listed`.
    """

    address: int
    stride: int
    itemsize: int


class Arrays(NamedTuple):
    """What changes from call to call. The counts are those of `Selection`."""

    logits: int
    bitmask: int
    entries: int
    logits_rows: int
    bitmask_rows: int


class Geometry(NamedTuple):
    """What a `Spec` fixes."""

    row_stride: int
    column_stride: int
    width: int
    columns: int
    mask_row_stride: int
    word_stride: int
    words: int
    vocab_offset: int
    fill: int
    """64 bits of repeated -inf."""


class MaskArguments(NamedTuple):
    arrays: Arrays
    rows: Vector
    mask_rows: Vector
    listed: Listed
    geometry: Geometry


class Settings(NamedTuple):
    """A `Sampling`. A seed with stride 0 is shared, and the kernel adds the row's number to it."""

    temperature: Vector
    top_k: Vector
    top_p: Vector
    min_p: Vector
    seed: Vector
    step: Vector
    top_p_after_top_k: int
    top_p_after_min_p: int
    logprobs: int
    """-1 for none."""
    logprobs_after: int
    """A place in `LOGPROBS_AFTER`."""


class Results(NamedTuple):
    """The addresses of a `Sampled`'s arrays."""

    ids: int
    logprobs: int
    top_ids: int
    top_logprobs: int


AFTER_MASK, AFTER_TEMPERATURE, AFTER_FILTERS = range(len(LOGPROBS_AFTER))


@cache
def _field_types(record: Any) -> tuple[Any, ...]:
    return get_args(record) or tuple(get_type_hints(record).values())


def filled(record: Any, values: Iterator[Any]) -> Any:
    """A record whose fields, nested ones too, take the next of `values` in turn."""
    if record is int:
        return next(values)
    fields = [filled(kind, values) for kind in _field_types(record)]
    return record(*fields) if hasattr(record, "_fields") else tuple(fields)


@cache
def size_of(record: Any) -> int:
    fields = count()
    filled(record, fields)
    return 8 * next(fields)


def packer(record: Any) -> Callable[..., bytes]:
    """Packs a record's integers, given in order. A nested record is its parts' bytes, joined."""
    return struct.Struct(f"{size_of(record) // 8}q").pack


def unpacked(record: Any, packed: bytes) -> Any:
    return filled(record, iter(memoryview(packed).cast("q")))


def c_structs(record: Any) -> str:
    """C declarations of a record and of those within it."""
    fields = get_type_hints(record)
    nested = dict.fromkeys(kind for kind in fields.values() if hasattr(kind, "_fields"))
    members = [
        f"{kind.__name__} {name};"
        if kind in nested
        else f"long long {name}{'' if kind is int else [size_of(kind) // 8]};"
        for name, kind in fields.items()
    ]
    return (
        "".join(map(c_structs, nested)) + f"struct {record.__name__} {{ {' '.join(members)} }};\n"
    )


pack_arrays, pack_vector = packer(Arrays), packer(Vector)
NO_INDEX = pack_vector(0, 0, 0)
_SEED_STRIDE = filled(Settings, count()).seed.stride
NOTHING_LISTED = bytes(size_of(Listed))
NO_INDICES = NO_INDEX + NO_INDEX + NOTHING_LISTED
_pack_sampling = packer(tuple[Settings, Results])
_pack_listed = [
    struct.Struct(f"{n}h{2 * (LISTED_ENTRIES - n)}x").pack for n in range(LISTED_ENTRIES + 1)
]


def pack_geometry(spec: Spec) -> bytes:
    logits, bitmask = spec.logits, spec.bitmask
    fill = spec.fill.to_bytes(logits.itemsize, "little") * (8 // logits.itemsize)
    geometry = Geometry(
        row_stride=logits.row_stride,
        column_stride=logits.column_stride,
        width=logits.width,
        columns=spec.columns,
        mask_row_stride=bitmask.row_stride,
        word_stride=bitmask.column_stride,
        words=bitmask.width,
        vocab_offset=spec.vocab_offset,
        fill=int.from_bytes(fill, "little", signed=True),
    )
    return packer(Geometry)(*geometry)


def lists_fit_arguments(selection: Selection) -> bool:
    entries, logits_rows, bitmask_rows, rows, mask_rows = selection
    lists = (type(rows) is list) + (type(mask_rows) is list)
    return not lists or (lists * entries <= LISTED_ENTRIES and logits_rows | bitmask_rows < 2**15)


def pack_indices(selection: Selection) -> bytes:
    """`MaskArguments` from `rows` to `listed`. Any lists have to fit."""
    packed = b""
    listed: list[int] = []
    for index in selection[3:]:
        if index is None:
            packed += NO_INDEX
        elif type(index) is DeviceIndex:
            array, layout = index
            packed += pack_vector(
                layout.library.address(array), layout.column_stride, layout.itemsize
            )
        else:
            packed += pack_vector(len(listed), 1, LISTED_ITEMSIZE)
            listed += index  # type: ignore[arg-type]
    return packed + (_pack_listed[len(listed)](*listed) if listed else NOTHING_LISTED)


def sampling_packer(logits: Layout) -> Callable[[Sampling, int], tuple[Array | Sampled, bytes]]:
    """Gives a function that allocates the results for some rows, and packs the `Settings` and the
    `Results`."""
    library, address = logits.library, logits.library.address
    new_ids, new_floats = (library.allocator(kind, logits.device) for kind in ("int64", "float32"))

    def pack(sampling: Sampling, rows: int) -> tuple[Array | Sampled, bytes]:
        fields: list[int] = []
        settings: tuple[Any, ...] = sampling[:6]
        for value in settings:
            kind = type(value)
            if kind is float:
                fields += _float_bits(value), 0, 0
            elif kind is int:
                fields += value, 0, 0
            else:
                size = value.itemsize
                fields += address(value), size, size
        if fields[_SEED_STRIDE] and settings[4].nbytes < rows * fields[_SEED_STRIDE]:
            fields[_SEED_STRIDE] = 0  # One seed serves every row.
        after_top_k, after_min_p, top_count, after = sampling[6:]
        ids = new_ids(rows)
        if top_count is None:
            fields += after_top_k, after_min_p, -1, 0, address(ids), 0, 0, 0
            return ids, _pack_sampling(*fields)
        tops = rows, top_count
        sampled = Sampled(ids, new_floats(rows), new_ids(tops), new_floats(tops))
        fields += after_top_k, after_min_p, top_count, LOGPROBS_AFTER.index(after)
        return sampled, _pack_sampling(*fields, *map(address, sampled))

    return pack


@lru_cache(maxsize=256)
def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("d", value), "little", signed=True)
