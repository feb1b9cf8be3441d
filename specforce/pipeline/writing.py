"""Writing frames, uint8 [T, H, W, 3], on a thread of their own, so that the generator does not wait for an encoder.

An MP4 is fragmented: each call's frames are playable once it returns, whatever then happens to the process.

An open encoder holds frames back to look ahead, and an open muxer holds its last fragment. So each call has its own of
both and closes them, and the fragments follow the first call's header, as the segments of a DASH stream do.
"""

import io
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..utils.checks import VIDEO, need
from ..utils.signals import uninterrupted

SUFFIXES = (".gif", ".mp4")
MAX_GIF_PIXELS = 1 << 29  # a GIF waits in memory until it is closed
MAX_WAITING = 8  # calls whose frames are not yet written; one more waits for the oldest
Write = Callable[[Tensor], None]
ENCODER = {"crf": "17", "preset": "veryfast", "bf": "0", "x264-params": "stitchable=1"}
MUXER = {
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "use_editlist": "0",
    "avoid_negative_ts": "disabled",  # it would move every fragment to time 0
}
DEPTH_COLOURS = ((40, 40, 40), (68, 1, 84), (49, 104, 142), (53, 183, 121), (253, 231, 37))  # 0 to 4, from viridis
LEAST_HEIGHT = 240
LABEL = 28
GAP = 4


def check_video_output(suffix: str, pixels: float = 0) -> None:
    if suffix.lower() == ".mp4":
        need("av", VIDEO)
    elif pixels > MAX_GIF_PIXELS:
        raise ValueError(f"a GIF holds at most {MAX_GIF_PIXELS:,} pixels in all its frames; write an .mp4")


@contextmanager
def video_writer(path: Path, fps: int, overlap: bool = True) -> Iterator[Write]:
    """Yields a function that appends frames. However the block ends, the file is playable if it got any."""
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
def mp4_writer(path: Path, fps: int) -> Iterator[Write]:
    need("av", VIDEO)
    written = 0
    fragments = 0
    with path.open("wb") as file:

        def write(frames: Tensor) -> None:
            nonlocal written, fragments
            if not len(frames):
                return
            fragments += 1
            data = _encoded(frames, fps, written, fragments)
            file.write(_without_header(data) if written else data)
            file.flush()
            written += len(frames)

        yield write


def _encoded(frames: Tensor, fps: int, first_frame: int, fragment: int) -> bytes:
    av = need("av", VIDEO)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4", container_options=MUXER | {"fragment_index": str(fragment)}) as container:
        track = container.add_stream("libx264", rate=fps, options=dict(ENCODER))
        track.height, track.width = frames.shape[1:3]
        track.pix_fmt = "yuv420p"
        track.codec_context.colorspace = 6  # BT.601, which the conversion uses; players guess by the size
        packets = []
        for number, frame in enumerate(frames, first_frame):
            picture = av.VideoFrame.from_ndarray(frame.numpy(), format="rgb24")
            picture.pts = number
            packets += track.encode(picture)
        for packet in (*packets, *track.encode()):
            packet.duration = 1
            container.mux(packet)
    return buffer.getvalue()


def _without_header(data: bytes) -> bytes:
    """From the first fragment on. A box starts with four bytes of length and four of type."""
    start = 0
    while data[start + 4 : start + 8] in (b"ftyp", b"moov"):
        start += int.from_bytes(data[start : start + 4], "big")
    return data[start:]


@contextmanager
def in_background(write: Write, overlap: bool = True) -> Iterator[Write]:
    """Yields `write` as a function that returns at once. An error is raised by a later call, or at the block's end.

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


def enlargement(height: int) -> int:
    return -(-LEAST_HEIGHT // height)


def depth_frames(depths: Tensor, like: Tensor) -> Tensor:
    """Depths [F, H/2, W/2] as frames like those of the video that they belong to."""
    frames, height, width, _ = like.shape
    stride = -(-frames // len(depths))  # a video's first latent frame may stand for fewer
    colours = torch.tensor(DEPTH_COLOURS, dtype=torch.uint8)[depths.cpu().clamp_max(len(DEPTH_COLOURS) - 1)]
    colours = colours.repeat_interleave(stride, 0)[-frames:]
    return colours.repeat_interleave(height // depths.shape[1], 1).repeat_interleave(width // depths.shape[2], 2)


def side_by_side(videos: dict[str, Tensor], depths: Tensor, steps: int = 4) -> Tensor:
    """Each video under its label, and then the last one's depth map under its key."""
    from PIL import Image, ImageDraw, ImageFont

    *_, last = videos.values()
    panels = [*videos.items(), ("steps", depth_frames(depths, last))]
    scale = enlargement(last.shape[1])
    height = scale * last.shape[1]
    width = scale * last.shape[2]
    sheet = Image.new("RGB", (len(panels) * (width + GAP) - GAP, LABEL + height), (16, 16, 16))
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    for i, (label, _) in enumerate(panels):
        left = i * (width + GAP)
        draw.rectangle((left - GAP, 0, left + width, LABEL), (16, 16, 16))  # over a label that was too long
        draw.text((left + 6, LABEL // 2), label, font=font, anchor="lm")
    for depth, colour in enumerate(DEPTH_COLOURS[1 : steps + 1], 1):
        text = f"{depth}+" if depth == len(DEPTH_COLOURS) - 1 < steps else str(depth)  # deeper ones share a colour
        draw.rectangle((left + 28 + 28 * depth, 4, left + 52 + 28 * depth, LABEL - 5), colour)
        draw.text((left + 40 + 28 * depth, LABEL // 2), text, "white" if depth < 3 else "black", font, "mm")

    result = torch.from_numpy(np.array(sheet)).repeat(len(last), 1, 1, 1)
    for i, (_, frames) in enumerate(panels):
        left = i * (width + GAP)
        result[:, LABEL:, left : left + width] = frames.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    return result
