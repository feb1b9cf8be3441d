"""The merged pass: a chunk's clean pass, run together with the next chunk's first step.

A finished chunk needs one more pass, at timestep 0, to put its clean keys and values into the cache. That pass is
deferred, and its rows go in front of the next chunk's. Matmuls and norms then run once over both, and only attention
tells the two segments apart. `ops.merged_attention` offers the same order to other samplers.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from .segments import Segment, split_rows


class Deferring(Protocol):
    """The part of a `History` that holds a clean pass back."""

    pending: Segment | None

    def can_merge(self, pending: Segment) -> bool: ...

    def write_pending(self) -> None: ...


def with_deferred_clean_pass(history: Deferring, step: Segment, merge: bool) -> list[Segment]:
    """Return the segments of a step's pass. A clean pass that cannot join them runs now, by itself."""
    clean = history.pending
    if clean is None:
        return [step]
    if not (merge and history.can_merge(clean)):
        history.write_pending()
        return [step]
    history.pending = None
    return [clean, step]


def stops(segment: Segment, is_last_layer: bool) -> bool:
    """Return whether a segment's rows are done once this layer has written their keys.

    Nothing reads the output of a clean pass, so its rows stop in the last layer.
    """
    return segment.clean and is_last_layer and not segment.keeps_output


def attend_in_order(
    segments: Sequence[Segment],
    is_last_layer: bool,
    write: Callable[[int], Tensor],
    attend: Callable[[int, Tensor], Tensor],
) -> list[Tensor]:
    """Run one layer's self-attention, and return the outputs of the segments that go on.

    Each segment attends before the next one writes. In a full window the new chunk takes the slots of the oldest
    frames, which the clean rows must still see.

    write:   stores the keys and values of the segment with this number, and returns its queries
    attend:  attends with those queries
    """
    outputs = []
    for number, segment in enumerate(segments):
        q = write(number)
        if not stops(segment, is_last_layer):
            outputs.append(attend(number, q))
    return outputs


def modulation_entries(segments: Sequence[Segment]) -> Tensor | None:
    """Return each row's entry in the pass's modulation table, which holds those of one segment after another."""
    if len(segments) == 1:
        return segments[0].entry_of_row
    numbers = segments[0].slots.new_empty((1, sum(segment.rows for segment in segments)))
    first = 0
    for segment, rows in zip(segments, split_rows(numbers, segments), strict=True):
        rows.fill_(first)
        if segment.entry_of_row is not None:
            rows += segment.entry_of_row
        first += 1 if segment.modulation is None else len(segment.modulation)
    return numbers
