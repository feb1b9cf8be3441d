"""Decoding a stream of chunks as it comes."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

import torch

from ..models.family import Decoder
from ..rollout import Chunk
from ..utils.codec_output import DecodedSoFar, PendingFrames


@dataclass
class DecodingTime:
    """The seconds spent on the chunks yielded so far. On a GPU they are its own, since the host does not wait."""

    seconds: float = 0.0


def decoded(
    chunks: Iterable[Chunk], codec: Decoder, device: torch.device, spent: DecodingTime | None = None
) -> Generator[Chunk, None, None]:
    """The chunks with their frames. On a GPU, each but the first is decoded while the next is generated."""
    spent = spent or DecodingTime()
    with closing(chunks):  # type: ignore[type-var]
        if device.type == "cuda":
            yield from _overlapped(chunks, codec, device, spent)
        else:
            yield from _in_turns(chunks, codec, spent)


def _in_turns(chunks: Iterable[Chunk], codec: Decoder, spent: DecodingTime) -> Generator[Chunk, None, None]:
    so_far = DecodedSoFar()
    for chunk in chunks:
        began = time.perf_counter()
        frames, so_far = so_far.frames(codec, chunk.latents)
        spent.seconds += time.perf_counter() - began
        yield replace(chunk, frames=frames.wait())


@dataclass
class _InFlight:
    chunk: Chunk
    frames: PendingFrames
    began: torch.cuda.Event
    ended: torch.cuda.Event

    def finish(self, spent: DecodingTime) -> Chunk:
        self.ended.synchronize()
        spent.seconds += self.began.elapsed_time(self.ended) / 1000
        return replace(self.chunk, frames=self.frames.wait())


def _overlapped(
    chunks: Iterable[Chunk], codec: Decoder, device: torch.device, spent: DecodingTime
) -> Generator[Chunk, None, None]:
    side = _decoding_stream(torch.cuda.current_stream(device).device)
    so_far = DecodedSoFar()
    waiting = None
    try:
        for index, chunk in enumerate(chunks):
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                began = side.record_event(torch.cuda.Event(enable_timing=True))
                frames, so_far = so_far.frames(codec, chunk.latents)
                ended = side.record_event(torch.cuda.Event(enable_timing=True))
            started = _InFlight(chunk, frames, began, ended)
            if index == 0:  # a viewer is waiting for it, so it does not wait for the second to be generated
                yield started.finish(spent)
                continue
            if waiting is not None:
                yield waiting.finish(spent)
            waiting = started
    finally:
        side.synchronize()
    if waiting is not None:
        yield waiting.finish(spent)


@cache
def _decoding_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all videos. torch caches memory by stream, so each new one would reserve a decoder's worth again."""
    return torch.cuda.Stream(device)
