"""Writing frames, uint8 [T, H, W, 3], on a background thread, so that the generator does not wait for an encoder.

An MP4 is fragmented: each call's frames are playable once it returns, whatever then happens to the process. An open
encoder holds frames back to look ahead, and an open muxer holds its last fragment. So each call opens and closes its
own encoder and muxer, and the fragments follow the first call's header, as the segments of a DASH stream do.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..utils.checks import VIDEO, need
from ..utils.signals import uninterrupted
from .mp4 import Write, mp4_writer

SUFFIXES = (".gif", ".mp4")
MAX_GIF_PIXELS = 1 << 29  # a GIF waits in memory until it is closed
MAX_WAITING = 8  # pending writes; a further call blocks until the oldest is done


def check_video_output(suffix: str, pixels: float = 0) -> None:
    if suffix.lower() == ".mp4":
        need("av", VIDEO)
    elif pixels > MAX_GIF_PIXELS:
        raise ValueError(f"a GIF holds at most {MAX_GIF_PIXELS:,} pixels in all its frames; write an .mp4")


@contextmanager
def video_writer(path: Path, fps: int, overlap: bool = True) -> Iterator[Write]:
    """Yield a function that appends frames to a video. However the block ends, the file is playable if it got any."""
    writer = mp4_writer if path.suffix.lower() == ".mp4" else _gif
    with writer(path, fps) as write, in_background(write, overlap) as submit:
        yield submit


@contextmanager
def _gif(path: Path, fps: int) -> Iterator[Write]:
    from PIL import Image

    images: list[Any] = []

    def write(frames: Tensor) -> None:
        images.extend(Image.fromarray(frame.numpy()).quantize(dither=Image.Dither.NONE) for frame in frames)

    try:
        yield write
    finally:
        if images:
            ends = [10 * round(100 * i / fps) for i in range(len(images) + 1)]  # a GIF counts hundredths of a second
            with uninterrupted():
                images[0].save(path, save_all=True, append_images=images[1:], duration=np.diff(ends).tolist(), loop=0)


@contextmanager
def in_background(write: Write, overlap: bool = True) -> Iterator[Write]:
    """Yield `write` as a function that returns at once. An error is raised by a later call, or at the block's end.

    However the block ends, all frames that were given before the first error are written by then.
    Without `overlap`, each call waits for its own frames.
    """
    max_waiting = MAX_WAITING if overlap else 0
    waiting: deque[Future[None]] = deque()
    failed = threading.Event()
    worker = ThreadPoolExecutor(1, "specforce-writer")

    def write_unless_failed(frames: Tensor) -> None:
        if failed.is_set():
            return  # these frames would follow a gap
        try:
            write(frames)
        except BaseException:
            failed.set()
            raise

    def submit(frames: Tensor) -> None:
        with uninterrupted():
            waiting.append(worker.submit(write_unless_failed, frames.clone()))
        while waiting and (waiting[0].done() or len(waiting) > max_waiting):
            waiting[0].result()
            waiting.popleft()

    try:
        yield submit
    finally:
        with uninterrupted():
            worker.shutdown()
    for written in waiting:
        written.result()
