"""Decoding a stream of chunks as it comes."""

import itertools
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..models.family import Decoder
from ..rollout import Chunk
from ..utils.codec_output import DecodedSoFar, PendingFrames
from ..utils.progress import mark, seconds_between


@dataclass
class DecodingTime:
    """The seconds spent on the chunks yielded so far. On a GPU they are its own, since the host does not wait."""

    seconds: float = 0.0


def decoded(
    chunks: Iterable[Chunk], codec: Decoder, device: torch.device, spent: DecodingTime | None = None, live: bool = False
) -> Generator[Chunk, None, None]:
    """The chunks with their frames.

    On a GPU the next chunk is generated before one is yielded, so that the card never waits for the host. That is not
    done for the first, for which a viewer is waiting, nor for a `live` stream, whose caller may switch after any chunk.
    """
    waiting: list[Callable[[], Chunk]] = []
    with closing(chunks):  # type: ignore[type-var]
        started = _started(chunks, codec, device, spent or DecodingTime())
        for number in itertools.count():
            try:
                waiting.append(next(started))
            except BaseException as error:
                yield from (finish() for finish in waiting)  # a finished chunk is not lost with the next
                if isinstance(error, StopIteration):
                    return
                raise
            if waiting[1:] or device.type != "cuda" or number == 0 or live:
                yield waiting.pop(0)()


def _started(
    chunks: Iterable[Chunk], codec: Decoder, device: torch.device, spent: DecodingTime
) -> Generator[Callable[[], Chunk], None, None]:
    """For each chunk, a function that waits for its frames."""
    so_far = DecodedSoFar()
    for chunk in chunks:
        began = mark(device)
        frames, so_far = so_far.frames(codec, chunk.latents)
        yield partial(_finish, chunk, frames, began, mark(device), spent)


def _finish(chunk: Chunk, frames: PendingFrames, began: Any, ended: Any, spent: DecodingTime) -> Chunk:
    spent.seconds += seconds_between(began, ended)
    return replace(chunk, frames=frames.wait())
