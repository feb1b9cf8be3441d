"""Decoding a stream of chunks as they are generated."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..models.family import Decoder
from ..sampling.rollout import Chunk
from ..utils.clock import mark, seconds_between
from ..utils.codec_output import ChunkDecoding, DecodedSoFar


@dataclass
class DecodingTime:
    """The seconds spent decoding the chunks yielded so far. On a GPU this is device time, as the host does not wait."""

    seconds: float = 0.0


def decoded(
    chunks: Iterator[Chunk], codec: Decoder, device: torch.device, spent: DecodingTime | None = None, live: bool = False
) -> Generator[Chunk, None, None]:
    """Yield each chunk with its decoded frames.

    On a GPU, the next chunk is generated before one is yielded, so that the GPU never waits for the host. The
    exceptions are the first chunk, for which a viewer is waiting, and a `live` stream, whose caller may switch prompts
    after any chunk.
    """

    def finished(chunk: Chunk, decoding: ChunkDecoding, began: Any, ended: Any) -> Chunk:
        if spent is not None:
            spent.seconds += seconds_between(began, ended)
        return replace(chunk, frames=decoding.frames())

    waiting: list[tuple[Any, ...]] = []
    latest: ChunkDecoding | None = None
    with closing(chunks):  # type: ignore[type-var]
        for number in itertools.count():
            try:
                chunk = next(chunks)
                began = mark(device)
                # Generating this chunk has waited for the GPU, so the chunk before is decoded by now.
                so_far = latest.progress() if latest else DecodedSoFar()
                latest = ChunkDecoding(so_far, codec, chunk.latents)
                waiting.append((chunk, latest, began, mark(device)))
            except BaseException as error:
                # A failure in this chunk must not lose the finished one before it.
                yield from itertools.starmap(finished, waiting)
                if isinstance(error, StopIteration):
                    return
                raise
            if waiting[1:] or device.type != "cuda" or number == 0 or live:
                yield finished(*waiting.pop(0))
