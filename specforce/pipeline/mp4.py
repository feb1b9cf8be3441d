"""An MP4 that grows by a fragment with each write, so that it plays whenever writing stops."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from ..utils.checks import VIDEO, need

Write = Callable[[Tensor], None]
# Without cpu-independent, x264 on AVX-512 can encode the same frames differently from run to run.
ENCODER = {"crf": "17", "preset": "veryfast", "bf": "0", "x264-params": "stitchable=1:cpu-independent=1"}
MUXER = {
    "movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer",
    "use_editlist": "0",
    "avoid_negative_ts": "disabled",  # it would move every fragment to time 0
}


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
    """Return an MP4's bytes from the first fragment on. A box starts with four bytes of length and four of type."""
    start = 0
    while data[start + 4 : start + 8] in (b"ftyp", b"moov"):
        start += int.from_bytes(data[start : start + 4], "big")
    return data[start:]
