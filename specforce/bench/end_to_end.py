"""From noise to a user's frames: the generator, a decoder and MP4 encoding, together and each alone."""

import copy
import importlib.util
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..engine.generator import Config
from ..models.family import Decoder
from ..models.units import WAN
from ..models.wan.tiny_decoder import LATENT_CHANNELS, TinyDecoder, random_decoder, tiny_dtype
from ..models.wan.vae import WanVae
from ..pipeline import Pipeline
from ..pipeline.decoding import decoded
from ..pipeline.writing import video_writer
from ..utils.codec_output import PendingFrames
from ..utils.extras import VIDEO, need
from . import timing
from .cases import relative_error
from .figures import Times
from .runs import Run, Setup

CPU = torch.device("cpu")
NAMES = {"wan": "Wan VAE, random weights", "tiny": "tiny, random weights"}


@dataclass
class DecoderChoice:
    """Its networks are loaded late, so that the generator's peak memory is its own."""

    choice: str
    is_asked: bool  # else only the fewest steps and the chosen methods run through it
    device: torch.device
    dtype: torch.dtype
    pipe: Pipeline | None

    @property
    def name(self) -> str:
        return NAMES.get(self.choice.lower(), Path(self.choice).name)

    @cached_property
    def codec(self) -> Decoder:
        dtype = tiny_dtype(self.device, self.dtype)
        if self.choice.lower() not in NAMES:
            return TinyDecoder.load(self.choice, self.device, dtype)
        return self.vae if self.choice.lower() == "wan" else random_decoder(self.device, dtype)

    @cached_property
    def vae(self) -> WanVae:
        """diffusers' default configuration is Wan 2.1's."""
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
            torch.manual_seed(0)
            need("diffusers", VIDEO).AutoencoderKLWan().save_pretrained(Path(folder) / "vae")
            return WanVae(Path(folder), self.device, self.dtype)

    def encode_scene(self, setup: Setup) -> None:
        """All that a world model's picture costs in a pipeline. The timed rollout runs on a stand-in of the result."""
        if self.pipe is not None and setup.conditioning is not None:
            pipe = copy.copy(self.pipe)
            pipe.codec = self.vae
            image = torch.zeros(*(WAN.pixels * side for side in setup.size), 3, dtype=torch.uint8)
            scene = {"image": image, "camera": pipe.family.random_camera(0, setup.frames), "size": setup.size}
            request: Any = pipe.request(setup.prompt(), None, frames=setup.frames, verifier=None, **scene)[0]
            for start in range(0, setup.frames, setup.window.chunk):
                request.conditioning.inputs(start, start + setup.window.chunk)


def choose_decoder(
    asked: str | None,
    config: Config,
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float32,
    pipe: Pipeline | None = None,
) -> DecoderChoice | None:
    """For wan, tiny, none or the path of a TAEHV file. What could not be loaded is refused now."""
    encodes = pipe is not None and pipe.family.has_camera
    is_too_slow = encodes and device.type == "cpu"  # its picture's encoding takes minutes
    choice = str(asked or ("tiny" if config.out_dim == LATENT_CHANNELS and not is_too_slow else "none"))
    if choice.lower() == "none":
        return None
    if config.out_dim != LATENT_CHANNELS:
        raise ValueError(f"a decoder takes latents of {LATENT_CHANNELS} channels; this model's have {config.out_dim}")
    if choice.lower() == "wan" or encodes:
        need("diffusers", VIDEO)
    if choice.lower() not in NAMES:
        if not Path(choice).expanduser().is_file():
            raise ValueError(f"a decoder must be none, wan, tiny or a TAEHV file; got {choice}")
        TinyDecoder.load(choice)
    return DecoderChoice(choice, asked is not None, device, dtype, pipe)


def measure_end_to_end(run: Run, decoder: DecoderChoice, repeats: int) -> tuple[dict[str, Any], list[float]]:
    """The figures of a run whose generator has been timed, and its clips' errors against the stages alone."""
    setup = run.setup
    device = setup.model.device
    decoder.encode_scene(setup)
    with closing(decoded(run.chunks(), decoder.codec, device)) as chunks:
        list(itertools.islice(chunks, 2))  # warms the decoder up: a video's first chunk has shapes of its own
    stages, thumbnails = _stages_alone(run, decoder)

    seconds, first_frames, errors = [], [], []
    for _ in range(repeats):  # each by the route of `specforce generate`, until its MP4 file is closed
        arrived = []
        began = timing.now(device)
        decoder.encode_scene(setup)
        with _encoding(setup.batch) as encode:
            for chunk in decoded(run.chunks(), decoder.codec, device):
                assert chunk.frames is not None
                arrived.append((timing.now(CPU), chunk.latents, _thumbnail(chunk.frames)))  # the device is not awaited
                encode(chunk.frames)
        seconds.append(timing.now(device) - began)
        times, latents, frames = zip(*arrived, strict=True)
        first_frames.append(times[0] - began)
        errors.append(relative_error(torch.cat(latents, 2).cpu(), torch.cat(run.latents, 2).double()))
        errors.append(relative_error(torch.cat(frames, 1), thumbnails.double()))
    return _figures(run.times, seconds, first_frames, stages), errors


def project_end_to_end(decoder: DecoderChoice, clips: list[Times], tflops: float) -> dict[str, Any]:
    """The decoder's FLOPs at the card's rate, after the generator's, as they share its tensor cores."""
    batch, frames, rows, columns = clips[0].depths.shape
    state = None
    frame_seconds = []  # of a video's first latent frame, and of a later one
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            _, state = decoder.codec.decode(torch.zeros(1, LATENT_CHANNELS, 1, 2, 2), state)  # one token
        frame_seconds.append(batch * rows * columns * counter.get_total_flops() / (1e12 * tflops))
    first, later = frame_seconds
    runs = []
    for times in clips:
        stages = {"generating": sum(times.seconds), "decoding": first + (frames - 1) * later}
        first_frame = times.seconds[0] + first + (times.window.chunk - 1) * later
        runs.append({"mean_steps": times.mean_steps, **_figures(times, [sum(stages.values())], [first_frame], stages)})
    return {"decoder": decoder.name, "runs": runs}


def _figures(times: Times, seconds: list[float], first_frames: list[float], stages: dict[str, float]) -> dict[str, Any]:
    frames = len(times.depths) * WAN.video_frames(times.depths.shape[1])
    return {
        "fps": frames / statistics.median(seconds),
        "fps_error": timing.standard_error([frames / took for took in seconds]),
        "first_frame_ms": 1e3 * statistics.median(first_frames),
        "stages": {name: {"ms": 1e3 * took, "share": took / sum(stages.values())} for name, took in stages.items()},
    }


def _stages_alone(run: Run, decoder: DecoderChoice) -> tuple[dict[str, float], Tensor]:
    """Each stage's seconds for one clip with nothing beside it, and thumbnails of the frames."""
    device = run.setup.model.device
    seconds = {"generating": sum(run.times.seconds), "decoding": 0.0, "copying": 0.0}
    if run.setup.conditioning is not None:
        seconds["conditioning"], _ = timing.timed(device, decoder.encode_scene, run.setup)
    state = None
    pieces = []
    for latents in (latents.to(device) for latents in run.latents):
        took, (pixels, state) = timing.timed(device, decoder.codec.decode, latents, state)
        seconds["decoding"] += took
        took, frames = timing.timed(device, lambda x, z: PendingFrames(x, z, "the decoder").wait(), pixels, latents)
        seconds["copying"] += took
        pieces.append(frames.clone())

    if importlib.util.find_spec("av"):
        began = timing.now(device)
        with _encoding(run.setup.batch) as encode:
            for frames in pieces:
                encode(frames)
        seconds["encoding"] = timing.now(device) - began
    return seconds, torch.cat([_thumbnail(frames) for frames in pieces], 1)


@contextmanager
def _encoding(batch: int) -> Iterator[Callable[[Tensor], object]]:
    """Yields a function that appends frames [B, T, H, W, 3] to temporary MP4 files. Without PyAV it drops them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        videos = range(batch if importlib.util.find_spec("av") else 0)
        writers = [stack.enter_context(video_writer(folder / f"{video}.mp4", WAN.fps)) for video in videos]
        yield lambda frames: [write(frames[video]) for video, write in enumerate(writers)]


def _thumbnail(frames: Tensor) -> Tensor:
    """A pixel of each latent, so that a clip's frames need not be kept."""
    return frames[:, :, :: WAN.pixels, :: WAN.pixels].clone()
