"""Launches the sampler's kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import triton.language as tl

from maskops.arrays.library import HOST, Array
from maskops.backends.arguments import (
    NO_INDEX,
    NO_INDICES,
    NOTHING_LISTED,
    pack_arrays,
    pack_geometry,
    pack_indices,
    pack_vector,
    packer,
    sampling_packer,
)
from maskops.backends.gpu.backend import has_aligned_words
from maskops.backends.staging import staged
from maskops.backends.triton import launch
from maskops.backends.triton.sampler.draw import EVERY_FILTER, NO_FILTER, TOP_P_ALONE, draw_tokens
from maskops.backends.triton.sampler.logprobs import write_logprobs
from maskops.backends.triton.sampler.merge import MERGE_BLOCK, MergeArguments, Merged, merge_masks
from maskops.backends.triton.sampler.ranking import workspace_bytes
from maskops.backends.triton.sampler.rows import GROUP, SMALL_K, SampleArguments, Scratch
from maskops.backends.triton.sampler.search import BRACKET
from maskops.backends.triton.sampler.summary import STEP_GROUPS, summarise_groups
from maskops.contract.backend import Sampler
from maskops.contract.sampling import FILTERS, Sampling
from maskops.contract.selection import Selection
from maskops.contract.spec import Spec, word_count

ROW_WARPS = 8
"""For a program that has a row to itself. It fixes the order of sums, so it is no tile."""

ROW_REGISTERS = 128
"""Two such programs fit a multiprocessor."""

SUMMARY_REGISTERS: int | None = 64
"""Few enough to keep a multiprocessor full of one-warp programs."""

_pack_scratch, _pack_merged = packer(Scratch), packer(Merged)


def prepare_sampler(spec: Spec, steps: int) -> Sampler:
    sample = staged(spec, lambda within_reach: _FusedSampler(within_reach, steps).sample)
    if spec.has_unchecked_indices or HOST not in (spec.indices, spec.bitmask_indices):
        return sample

    def sample_by_row(
        logits: Array, bitmask: Array, selection: Selection, sampling: Sampling
    ) -> Any:
        """A row looks its mask up, which saves merging."""
        _, rows, bitmask_rows, _, _ = selection
        by_row = Selection(rows, rows, bitmask_rows, None, selection.mask_of_each_row())
        return sample(logits, bitmask, by_row, sampling)

    return sample_by_row


class _FusedSampler:
    def __init__(self, spec: Spec, steps: int) -> None:
        layout, library, device = spec.logits, spec.logits.library, spec.logits.device
        self._address, self._bitmask_address = library.address, spec.bitmask.library.address
        self._current_stream = library.stream_getter(device)
        self._with_scratch = library.scratch_allocator(device)
        self._pack_sampling, self._geometry = sampling_packer(layout), pack_geometry(spec)
        self._unindexed = None if spec.has_indices else NO_INDICES + self._geometry

        step_groups, filters = STEP_GROUPS.value, spec.sampling & FILTERS
        variant = TOP_P_ALONE if filters == {"top_p"} else EVERY_FILTER if filters else NO_FILTER
        self._groups = -(-spec.columns // (GROUP.value * step_groups)) * step_groups
        self._blocks = -(-self._groups // (step_groups * steps))
        self._columns, self._value_bytes = spec.columns, max(4, layout.itemsize)
        self._capacity, workspace = self._workspace_for(0)
        self._summary_bytes = self._groups * (self._value_bytes + 8)
        self._row_bytes = self._summary_bytes + workspace * bool(filters)

        dtype, overlaps = getattr(tl, layout.dtype), launch.overlaps_launches(device)
        registers = SUMMARY_REGISTERS if layout.itemsize <= 4 else None
        self._summarise = launch.load(
            device, summarise_groups, SampleArguments, 1, registers,
            DTYPE=dtype, STEPS=steps, OVERLAPS=overlaps,
        )  # fmt: skip
        self._draw = launch.load(
            device, draw_tokens, SampleArguments, ROW_WARPS, ROW_REGISTERS,
            DTYPE=dtype, THREADS=32 * ROW_WARPS, FILTERS=variant.value, OVERLAPS=overlaps,
        )  # fmt: skip
        if "logprobs" in spec.sampling:
            self._write_logprobs = launch.load(
                device, write_logprobs, SampleArguments, ROW_WARPS, ROW_REGISTERS,
                DTYPE=dtype, THREADS=32 * ROW_WARPS, OVERLAPS=overlaps,
            )  # fmt: skip

        names_rows = spec.indices is not None and spec.has_unchecked_indices
        self._merges = names_rows or not has_aligned_words(spec)
        if self._merges:
            self._merge = launch.load(device, merge_masks, MergeArguments, 4, None)
            self._words, self._skipped_words = word_count(spec.columns), spec.vocab_offset // 32
            merged = spec.bitmask.contiguous(self._words)
            merged = merged._replace(width=self._skipped_words + self._words)
            self._merged_geometry = pack_geometry(replace(spec, bitmask=merged))

    def _workspace_for(self, k: int) -> tuple[int, int]:
        """The capacity and the bytes that sorting the k best tokens, or a small k's, needs."""
        capacity = min(max(k, SMALL_K.value) + BRACKET.value + 8, self._columns) + 3 & -4
        return capacity, workspace_bytes(self._groups, capacity, self._value_bytes)

    def sample(
        self, logits: Array, bitmask: Array, selection: Selection, sampling: Sampling
    ) -> Any:
        entries, rows, bitmask_rows, _, _ = selection
        address, words = self._address(logits), self._bitmask_address(bitmask) if entries else 0
        mask = pack_arrays(address, words, entries, rows, bitmask_rows)
        mask += self._unindexed or pack_indices(selection) + self._geometry
        result, settings = self._pack_sampling(sampling, rows)
        size, logprobs, stream = rows * self._row_bytes, sampling.logprobs, self._current_stream()
        if logprobs is not None:
            size += rows * self._workspace_for(logprobs)[1]
        if self._merges and entries:
            size += rows * (8 + 4 * self._words)
            self._with_scratch(
                size, stream, self._merge_and_run, mask, settings, rows, logprobs, address, size
            )
        else:
            self._with_scratch(size, stream, self._run, mask + settings, rows, logprobs)
        return result

    def _run(self, scratch: int, stream: int, call: bytes, rows: int, logprobs: int | None) -> None:
        workspaces = scratch + rows * self._summary_bytes
        arguments = call + _pack_scratch(scratch, workspaces, self._groups, self._capacity)
        self._summarise(stream, self._blocks, rows, arguments)
        self._draw(stream, 1, rows, arguments)
        if logprobs is not None:
            workspaces, capacity = (
                scratch + rows * self._row_bytes,
                self._workspace_for(logprobs)[0],
            )
            arguments = call + _pack_scratch(scratch, workspaces, self._groups, capacity)
            self._write_logprobs(stream, 1, rows, arguments)

    def _merge_and_run(
        self, scratch: int, stream: int, mask: bytes, settings: bytes, rows: int,
        logprobs: int | None, logits: int, size: int,
    ) -> None:  # fmt: skip
        """The merged bitmask and its rows take the end of the scratch memory."""
        merged = scratch + size - 4 * rows * self._words
        mask_rows, blocks = merged - 8 * rows, -(-self._words // MERGE_BLOCK.value)
        self._merge(stream, blocks, rows, mask + _pack_merged(merged, self._words, mask_rows))
        mask = pack_arrays(logits, merged - 4 * self._skipped_words, rows, rows, rows)
        mask += NO_INDEX + pack_vector(mask_rows, 8, 8) + NOTHING_LISTED + self._merged_geometry
        self._run(scratch, stream, mask + settings, rows, logprobs)
