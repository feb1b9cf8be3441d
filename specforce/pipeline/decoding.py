"""Decoding a stream of chunks as it comes."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace

import torch

from ..pixels import to_frames
from ..rollout import Chunk
from .codec import Codec


def decoded(chunks: Iterable[Chunk], codec: Codec, device: torch.device) -> Generator[Chunk, None, None]:
    """The chunks with their frames. On a card, each is decoded on a stream of its own while the next is generated."""
    with closing(chunks):  # type: ignore[type-var]
        yield from _overlapped(chunks, codec, device) if device.type == "cuda" else _in_turns(chunks, codec)


def _in_turns(chunks: Iterable[Chunk], codec: Codec) -> Generator[Chunk, None, None]:
    state = None
    for chunk in chunks:
        with torch.no_grad():
            pixels, state = codec.decode(chunk.latents, state)
        yield replace(chunk, frames=to_frames(pixels))


def _overlapped(chunks: Iterable[Chunk], codec: Codec, device: torch.device) -> Generator[Chunk, None, None]:
    side, state, waiting = torch.cuda.Stream(device), None, None
    try:
        for chunk in chunks:
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side), torch.no_grad():
                pixels, state = codec.decode(chunk.latents, state)
                # The chunk is held until its event, so the allocator cannot hand its latents to the other stream.
                started = replace(chunk, frames=to_frames(pixels).to("cpu", non_blocking=True)), side.record_event()
            if waiting is not None:
                waiting[1].synchronize()
                yield waiting[0]
            waiting = started
    finally:
        side.synchronize()
    if waiting is not None:
        yield waiting[0]
