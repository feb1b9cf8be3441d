"""From noise to a user's frames: the generator, a decoder and MP4 encoding, together and each alone."""

import copy
import importlib.util
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..models.families import PRESETS
from ..models.family import Decoder
from ..models.wan.decoder import WanDecoder
from ..models.wan.tiny_decoder import LATENT_CHANNELS, TinyDecoder, random_decoder
from ..models.wan.vae import WanVae
from ..models.wan.vae_weights import CONFIG, decoder_dtype, random_weights
from ..ops.testing import timing
from ..ops.testing.cases import relative_error
from ..pipeline import Pipeline
from ..pipeline.decoding import decoded
from ..pipeline.policies import DEFAULT_POLICY
from ..pipeline.writing import video_writer
from ..utils.checks import VIDEO, need
from ..utils.codec_output import to_frames
from .runs import Run

CPU = torch.device("cpu")
NAMES = {"wan": "Wan VAE, random weights", "tiny": "tiny, random weights", "own": "the model's own", "none": None}
DEFAULT = DEFAULT_POLICY.name  # of the row that runs what `generate` does
SMALL_VAE = {"base_dim": 16}  # for the small shapes, which are as much narrower than the 1.3B model


class EndToEnd:
    """Networks load late, so that the generator's peak memory is its own.

    asked:  wan, tiny, own, none or a TAEHV file. By default, the decoder that `generate` would use
    shape:  the name of the generator's shape, if its weights are random
    """

    def __init__(self, pipe: Pipeline, asked: str | None, shape: str = "") -> None:
        self.pipe = pipe
        self.is_asked = asked is not None  # else only the default, the fewest steps and the methods are decoded
        is_projected = pipe.model.device.type == "meta"
        self.device: torch.device = CPU if is_projected else pipe.model.device
        self.dtype: torch.dtype = torch.float32 if is_projected else pipe.model.dtype
        channels = pipe.model.config.out_dim
        self.choice = str(asked or _usual_decoder(pipe)).lower()
        self.name = NAMES.get(self.choice, Path(asked or "").name)
        self.sizes: dict[str, Any] = {}
        if self.choice == "wan" and not asked and shape.startswith("small"):
            self.sizes = SMALL_VAE
            self.name = "Wan VAE at a sixth of its width, random weights"
        if self.choice not in ("own", "none") and channels != LATENT_CHANNELS:
            raise ValueError(f"a decoder takes latents of {LATENT_CHANNELS} channels; this model's have {channels}")
        if self.choice == "own" and is_projected and not pipe.preset.folder:
            raise ValueError("an estimate loads no weights, so its decoder is wan, tiny or a file; got own")
        if self.name and pipe.family.has_camera and not is_projected:
            need("diffusers", VIDEO)
        if asked and self.choice not in NAMES:
            if not Path(asked).expanduser().is_file():
                raise ValueError(f"a decoder must be none, own, wan, tiny or a TAEHV file; got {asked}")
            self.codec = TinyDecoder.load(asked, self.device, decoder_dtype(self.device, self.dtype))

    @cached_property
    def codec(self) -> Decoder:
        if self.choice == "tiny":
            return random_decoder(self.device, decoder_dtype(self.device, self.dtype))
        return self._wan_decoder() if self.choice == "wan" else self.pipe.codec

    def _wan_decoder(self, winograd: bool | None = None) -> WanDecoder:
        dtype = decoder_dtype(self.device, self.dtype)
        return WanDecoder.random(self.pipe.model.device, dtype, winograd=winograd, **self.sizes)

    @cached_property
    def _vae(self) -> WanVae:
        """diffusers' VAE in the generator's dtype, with the decoder's weights of `WanDecoder.random`."""
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            vae = need("diffusers", VIDEO).AutoencoderKLWan(**self.sizes).eval()
        vae.load_state_dict(random_weights(CONFIG | self.sizes), strict=False)
        return WanVae(vae, self.device, self.dtype)

    def beside_others(self, run: Run, repeats: int, compiles: bool) -> tuple[dict[str, Any], list[float]]:
        """Time a later chunk in each form of Wan's decoder, in turns. Also return the others' distance from ours."""
        codecs: dict[str, Any] = {"ours": self._wan_decoder(), "ours, direct": self._wan_decoder(winograd=False)}
        if importlib.util.find_spec("diffusers"):
            codecs["diffusers"] = self._vae
            if compiles:
                codecs["diffusers, compiled"] = copy.deepcopy(self._vae)
                codecs["diffusers, compiled"].vae.decoder.compile()
        latents = run.latents[0].to(self.device)
        calls, pixels, memory = [], [], []
        for codec in codecs.values():
            timing.reset_peak_memory(self.device)
            before = timing.peak_memory(self.device) or 0
            calls.append(partial(codec.decode, latents, codec.decode(latents, None)[1]))
            pixels.append(calls[-1]()[0].cpu())
            memory.append((timing.peak_memory(self.device) or 0) - before)
        turns = [[timing.timed(self.device, call)[0] for call in calls] for _ in range(repeats)]
        ms = [1e3 * statistics.median(column) for column in zip(*turns, strict=True)]
        rows = [{"ms": x, "over_ours": x / ms[0], "more_memory_bytes": y} for x, y in zip(ms, memory, strict=True)]
        return dict(zip(codecs, rows, strict=True)), [relative_error(x, pixels[0].double()) for x in pixels[1:]]

    def measure(self, run: Run) -> tuple[dict[str, Any], list[float]]:
        """The figures of a run whose generator has been timed, and its clips' errors against the stages alone."""
        if run.conditioning is not None and self.choice != "own":
            self.pipe.codec = self._vae  # which encodes the picture
        self._clip(run, stop_after=2)  # warms the decoder up: a video's first chunk has shapes of its own
        stages, decoding, thumbnails = self._stages_alone(run)
        seconds, clips = zip(*(timing.timed(self.device, self._clip, run) for _ in run.repeats), strict=True)
        first_frames, latents, frames = zip(*clips, strict=True)
        errors = [relative_error(torch.cat(x, 2).cpu(), torch.cat(run.latents, 2).double()) for x in latents]
        errors += [relative_error(torch.cat(x, 1), thumbnails.double()) for x in frames]
        return _figures(run, seconds, first_frames, stages, decoding), errors

    def project(self, runs: Sequence[Run], tflops: float) -> list[dict[str, Any]]:
        """The decoder's FLOPs at the card's rate, after the generator's, as they share its tensor cores."""
        grid = runs[0].depths.shape[2:] if self.choice == "wan" else (1, 1)  # the others cost the same for each token
        shape = 1, self.pipe.model.config.out_dim, 1, *(self.pipe.preset.patch * side for side in grid)
        latent = torch.zeros(shape, device="meta" if self.choice == "wan" else CPU)
        count = runs[0].depths[:, 0].numel() / (grid[0] * grid[1])
        state = None
        frame_seconds = []  # of a video's first latent frame, and of a later one
        for _ in range(2):
            with FlopCounterMode(display=False) as counter:
                _, state = self.codec.decode(latent, state)
            frame_seconds.append(count * counter.get_total_flops() / (1e12 * tflops))
        first, later = frame_seconds
        rows = []
        for run in default_first(runs):
            stages = {"generating": sum(run.seconds), "decoding": first + (run.frames - 1) * later}
            first_frame = run.seconds[0] + first + (run.window.chunk - 1) * later
            rows.append(_figures(run, [sum(stages.values())], [first_frame], stages, run.window.chunk * later))
        return rows

    def _clip(self, run: Run, stop_after: int | None = None) -> tuple[float, list[Tensor], list[Tensor]]:
        """By the route of `specforce generate`: the seconds to the first frame, the latents, and thumbnails."""
        began = timing.now(self.device)
        arrivals, latents, thumbnails = [], [], []

        def frames() -> Iterable[Tensor]:
            for chunk in decoded(run.chunks(), self.codec, self.device):
                assert chunk.frames is not None
                arrivals.append(timing.now(CPU))  # waiting for the device here would undo the overlap
                latents.append(chunk.latents)
                thumbnails.append(_thumbnail(chunk.frames))
                yield chunk.frames
                if len(arrivals) == stop_after:
                    return

        _encode_scene(run)
        _write(run, frames())
        return arrivals[0] - began, latents, thumbnails

    def _stages_alone(self, run: Run) -> tuple[dict[str, float], float, Tensor]:
        """Each stage's seconds for one clip on its own, those of decoding its last chunk, and thumbnails."""
        device = self.device
        seconds = {"generating": sum(run.seconds), "decoding": 0.0, "copying": 0.0}
        if run.conditioning is not None:
            seconds["conditioning"], _ = timing.timed(device, _encode_scene, run)
        state = None
        pieces = []
        for latents in (latents.to(device) for latents in run.latents):
            decoding, (pixels, state) = timing.timed(device, self.codec.decode, latents, state)
            seconds["decoding"] += decoding
            took, frames = timing.timed(device, lambda x: to_frames(x).cpu(), pixels)
            seconds["copying"] += took
            pieces.append(frames)
        if importlib.util.find_spec("av"):
            seconds["encoding"], _ = timing.timed(device, _write, run, pieces)
        return seconds, decoding, torch.cat([_thumbnail(frames) for frames in pieces], 1)


def default_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.name != DEFAULT)


def _usual_decoder(pipe: Pipeline) -> str:
    """Name the decoder of `generate`. Random weights stand in for Wan's, so that nothing more is downloaded."""
    device = pipe.model.device
    if pipe.preset.folder:
        return "own"
    if pipe.family.has_camera and device == CPU:  # encoding its picture takes minutes
        return "none"
    if pipe.model.config.out_dim == LATENT_CHANNELS:
        return "wan"
    return "own" if pipe.name in PRESETS and device.type != "meta" else "none"


def _encode_scene(run: Run) -> None:
    """All that a world model's picture costs in a pipeline. The timed rollout runs on a stand-in of the result."""
    if run.conditioning is not None:
        image = torch.zeros(*(run.pipe.preset.units.pixels * side for side in run.size), 3, dtype=torch.uint8)
        scene: Any = run.request(image=image, camera=run.pipe.family.random_camera(0, run.frames)).conditioning
        for start in range(0, run.frames, run.window.chunk):
            scene.inputs(start, start + run.window.chunk)


def _write(run: Run, pieces: Iterable[Tensor]) -> None:
    """Frames [B, T, H, W, 3] into temporary MP4 files. Without PyAV they are dropped."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        paths = [Path(folder) / f"{video}.mp4" for video in range(run.batch) if importlib.util.find_spec("av")]
        writers = [stack.enter_context(video_writer(path, run.pipe.preset.units.fps)) for path in paths]
        for frames in pieces:
            for write, video in zip(writers, frames, strict=False):
                write(video)


def _thumbnail(frames: Tensor) -> Tensor:
    return frames[:, :, ::8, ::8].clone()


def _figures(
    run: Run, seconds: Sequence[float], firsts: Sequence[float], stages: dict[str, float], decoding: float
) -> dict[str, Any]:
    """On a full window, a chunk's `decoding` is added to its generation, since each fills a card."""
    span = run.spans.get("full_window")
    frames = run.batch * run.pipe.preset.units.video_frames(run.frames)
    return {
        **run.identity(),
        "fps": frames / statistics.median(seconds),
        "fps_error": timing.standard_error([frames / took for took in seconds]),
        "on_device_fps": frames / (stages["generating"] + stages["decoding"]),  # with no copy to the host and no MP4
        "full_window_fps": span and run.fps([took + decoding for took in run.seconds], span),
        "first_frame_ms": 1e3 * statistics.median(firsts),
        "stages": {name: {"ms": 1e3 * took, "share": took / sum(stages.values())} for name, took in stages.items()},
    }
