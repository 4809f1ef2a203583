"""Checks a call's arrays and options, and describes it to the backends."""

from __future__ import annotations

from dataclasses import dataclass

from maskops.arrays.library import HOST, Array, Device, Layout
from maskops.arrays.lookup import layout_of
from maskops.contract.options import IndexArgument, Options, whole_number
from maskops.contract.selection import DeviceIndex
from maskops.runtime.process import warn_once

NEGATIVE_INFINITY_BITS = {
    "float16": 0xFC00,
    "bfloat16": 0xFF80,
    "float32": 0xFF80_0000,
    "float64": 0xFFF0_0000_0000_0000,
}
_MOST_SAMPLED_COLUMNS = 2**30  # Samplers count columns in 32 bits.


@dataclass(frozen=True)
class Spec:
    """A checked call, less what changes from step to step: row counts, indices and addresses."""

    logits: Layout
    bitmask: Layout
    """Of width 0 for a sampling call with no bitmask."""
    columns: int
    """How many leading columns take part. Masking leaves the others, and sampling ignores them."""
    vocab_offset: int = 0
    indices: Device | None = None
    """Where `indices` lives, or None if the call has none."""
    bitmask_indices: Device | None = None
    non_blocking: bool = False
    sampling: frozenset[str] = frozenset()
    """The `SAMPLING_FEATURES` that the call may use; none for masking."""
    has_foreign_inputs: bool = False
    """Whether a GPU bitmask or index array belongs to another library than the logits."""

    @property
    def fill(self) -> int:
        """The bits of -inf."""
        return NEGATIVE_INFINITY_BITS[self.logits.dtype]

    @property
    def host_inputs(self) -> list[str]:
        """The arguments that have to cross from the host to the logits' device."""
        places = {
            "bitmask": self.bitmask.device,
            "indices": self.indices,
            "bitmask_indices": self.bitmask_indices,
        }
        return [name for name, place in places.items() if place == HOST != self.logits.device]

    @property
    def has_indices(self) -> bool:
        return self.indices is not None or self.bitmask_indices is not None

    @property
    def has_unchecked_indices(self) -> bool:
        return not {self.indices, self.bitmask_indices} <= {None, HOST}

    @property
    def rows_may_collide(self) -> bool:
        """Unchecked indices may give one row two masks, and then both have to apply."""
        return None not in (self.indices, self.bitmask_indices) and self.has_unchecked_indices


def word_count(tokens: int) -> int:
    return (tokens + 31) // 32


def rows_layout(argument: str, array: Array, dtypes: tuple[str, ...]) -> Layout:
    """The layout of an array that has to be one or more rows of one of `dtypes`."""
    layout = layout_of(array, argument)
    if layout.dtype not in dtypes:
        advice = ""
        if argument == "bitmask" and layout.dtype in ("bool", "uint8"):
            advice = " (maskops.pack_token_bitmask packs such a mask)"
        raise TypeError(
            f"{argument} has dtype {layout.dtype}; expected {' or '.join(dtypes)}{advice}"
        )
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} has shape {tuple(array.shape)}; expected 1 or 2 dimensions")
    return layout


def logits_layout(logits: Array) -> Layout:
    return rows_layout("logits", logits, tuple(NEGATIVE_INFINITY_BITS))


def bitmask_layout(bitmask: Array) -> Layout:
    return rows_layout("bitmask", bitmask, ("int32", "uint32"))


def checked_vocab_size(vocab_size: object, bitmask: Layout | None) -> int:
    size = whole_number("vocab_size", vocab_size, 1)
    if bitmask and size > 32 * bitmask.width:
        raise ValueError(
            f"vocab_size is {size}; expected at most {32 * bitmask.width}, "
            f"the bits in the bitmask's {bitmask.width} words"
        )
    return size


def check_reachable(argument: str, place: Device | None, logits: Device) -> None:
    if place not in (None, HOST, logits):
        expected = "the host" if logits == HOST else f"{logits} or the host"
        raise ValueError(f"{argument} is on {place} and logits on {logits}; expected {expected}")


def refuse_capture(spec: Spec) -> None:
    """A CUDA graph would hold what the host inputs are now, not what they are at each replay."""
    if spec.logits.library.is_capturing(spec.logits.device):
        raise RuntimeError(
            f"a CUDA graph would replay a stale copy of {' and '.join(spec.host_inputs)}, read "
            "from the host; pass arrays on the GPU, and change them in place between replays"
        )


def place_of(index: IndexArgument) -> Device | None:
    if isinstance(index, DeviceIndex):
        return index.layout.device
    return None if index is None else HOST


def describe(
    logits: Array,
    bitmask: Array | None,
    options: Options = Options(),  # noqa: B008
    sampling: frozenset[str] = frozenset(),
) -> Spec:
    """`options` holds the indices as `read_index` gives them."""
    layout = logits_layout(logits)
    words = None if bitmask is None and sampling else bitmask_layout(bitmask)
    indices = options.indices, options.bitmask_indices
    if words is None and indices != (None, None):
        raise ValueError("indices or bitmask_indices is given without a bitmask; expected one")
    check_reachable("bitmask", words and words.device, layout.device)
    check_reachable("indices", place_of(options.indices), layout.device)
    check_reachable("bitmask_indices", place_of(options.bitmask_indices), layout.device)

    offset, columns = whole_number("vocab_offset", options.vocab_offset, 0), layout.width
    if options.vocab_size is not None:
        columns = max(0, min(columns, checked_vocab_size(options.vocab_size, words) - offset))
    elif words and 0 < 64 * words.width < columns:
        warn_once(
            "narrow bitmask",
            f"the bitmask covers {32 * words.width} tokens, under half of the logits' {columns} "
            "columns, and forbids the rest; was it made with another tokenizer?",
        )
    if sampling and columns > _MOST_SAMPLED_COLUMNS:
        raise ValueError(f"logits has {columns} columns; expected at most 2**30 to choose from")

    words = words or Layout(layout.library, layout.device, "int32", 4, 0, 0, 4)
    inputs = [words, *(index.layout for index in indices if isinstance(index, DeviceIndex))]
    return Spec(
        layout._replace(records_gradients=False) if sampling else layout,
        words,
        columns,
        offset,
        place_of(options.indices),
        place_of(options.bitmask_indices),
        bool(options.non_blocking),
        sampling,
        any(other.device != HOST and other.library is not layout.library for other in inputs),
    )
