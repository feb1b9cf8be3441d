"""End-to-end timing: the generator, a decoder and MP4 encoding, together and each alone."""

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

from ..models.wan.vae import WanVae
from ..models.wan.vae_weights import CONFIG, random_weights
from ..ops.testing import timing
from ..ops.testing.cases import relative_error
from ..pipeline import Pipeline
from ..pipeline.decoding import decoded
from ..pipeline.method_spec import DEFAULT_SPEC
from ..pipeline.writing import video_writer
from ..utils.checks import VIDEO, need
from ..utils.codec_output import to_frames
from .decoders import DecoderChoice
from .runs import Run

CPU = torch.device("cpu")
DEFAULT = DEFAULT_SPEC.name  # the name of the row that runs the default of `generate`


class EndToEnd:
    """Times clips through a decoder. The arguments are those of `DecoderChoice`."""

    def __init__(self, pipe: Pipeline, asked: str | None, shape: str = "") -> None:
        self.pipe = pipe
        # If False, only the default, the fewest steps and the chosen methods are decoded.
        self.is_asked = asked is not None
        self.device = pipe.model.device
        has_picture = pipe.family.has_camera
        if has_picture and self.device == CPU and not pipe.preset.folder:  # encoding the picture takes minutes
            asked = asked or "none"
        self.decoder = DecoderChoice(pipe, asked, shape)
        if self.decoder.name and has_picture:
            need("diffusers", VIDEO)

    @cached_property
    def _vae(self) -> WanVae:
        """diffusers' VAE in the generator's dtype, with the decoder's weights of `WanDecoder.random`."""
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            vae = need("diffusers", VIDEO).AutoencoderKLWan(**self.decoder.sizes).eval()
        vae.load_state_dict(random_weights(CONFIG | self.decoder.sizes), strict=False)
        return WanVae(vae, self.device, self.pipe.model.dtype)

    def beside_others(self, run: Run, repeats: int, compiles: bool) -> tuple[dict[str, Any], list[float]]:
        """Time a later chunk in each form of Wan's decoder, in turns. Also return the others' distance from ours."""
        codecs: dict[str, Any] = {
            "ours": self.decoder.wan_decoder(),
            "ours, direct": self.decoder.wan_decoder(winograd=False),
        }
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
        """Return the end-to-end figures of a run that has been timed, and its clips' errors against the separate
        stages.
        """
        if run.conditioning is not None and self.decoder.kind != "own":
            self.pipe.codec = self._vae  # the VAE encodes the scene's image
        self._clip(run, stop_after=2)  # warms the decoder up: a video's first chunk has shapes of its own
        stages, decoding, thumbnails = self._stages_alone(run)
        seconds, clips = zip(*(timing.timed(self.device, self._clip, run) for _ in run.repeats), strict=True)
        first_frames, latents, frames = zip(*clips, strict=True)
        errors = [relative_error(torch.cat(x, 2).cpu(), torch.cat(run.latents, 2).double()) for x in latents]
        errors += [relative_error(torch.cat(x, 1), thumbnails.double()) for x in frames]
        return clip_figures(run, seconds, first_frames, stages, decoding), errors

    def _clip(self, run: Run, stop_after: int | None = None) -> tuple[float, list[Tensor], list[Tensor]]:
        """Make a clip as `specforce generate` does.

        Return the seconds to the first frame, the latents, and thumbnails.
        """
        began = timing.now(self.device)
        arrivals, latents, thumbnails = [], [], []

        def frames() -> Iterable[Tensor]:
            for chunk in decoded(run.chunks(), self.decoder.codec, self.device):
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
        """Time each stage of one clip alone.

        Return their seconds, the last chunk's decoding seconds, and thumbnails.
        """
        device = self.device
        seconds = {"generating": sum(run.seconds), "decoding": 0.0, "copying": 0.0}
        if run.conditioning is not None:
            seconds["conditioning"], _ = timing.timed(device, _encode_scene, run)
        state = None
        pieces = []
        for latents in (latents.to(device) for latents in run.latents):
            decoding, (pixels, state) = timing.timed(device, self.decoder.codec.decode, latents, state)
            seconds["decoding"] += decoding
            took, frames = timing.timed(device, lambda x: to_frames(x).cpu(), pixels)
            seconds["copying"] += took
            pieces.append(frames)
        if importlib.util.find_spec("av"):
            seconds["encoding"], _ = timing.timed(device, _write, run, pieces)
        return seconds, decoding, torch.cat([_thumbnail(frames) for frames in pieces], 1)


def default_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.name != DEFAULT)


def _encode_scene(run: Run) -> None:
    """Encode a world model's image as a pipeline would, for its cost.

    The timed rollout uses a stand-in for the result.
    """
    if run.conditioning is not None:
        image = torch.zeros(*(run.pipe.preset.units.pixels * side for side in run.size), 3, dtype=torch.uint8)
        scene: Any = run.request(image=image, camera=run.pipe.family.random_camera(0, run.frames)).conditioning
        for start in range(0, run.frames, run.window.chunk):
            scene.inputs(start, start + run.window.chunk)


def _write(run: Run, pieces: Iterable[Tensor]) -> None:
    """Write frames [B, T, H, W, 3] to temporary MP4 files. Without PyAV they are dropped."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        paths = [Path(folder) / f"{video}.mp4" for video in range(run.batch) if importlib.util.find_spec("av")]
        writers = [stack.enter_context(video_writer(path, run.pipe.preset.units.fps)) for path in paths]
        for frames in pieces:
            for write, video in zip(writers, frames, strict=False):
                write(video)


def _thumbnail(frames: Tensor) -> Tensor:
    return frames[:, :, ::8, ::8].clone()


def clip_figures(
    run: Run, seconds: Sequence[float], firsts: Sequence[float], stages: dict[str, float], decoding: float
) -> dict[str, Any]:
    """Return a clip's speeds. On a full window a chunk's `decoding` adds to its generation: each fills a GPU."""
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
