"""The entry points `generate` and `stream`, and their results."""

import threading
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Generic, TypedDict, TypeVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..engine import LONGLIVE, EngineConfig, Generator, Prompts, Request, VideoOptions, check_request
from ..engine.parallel import check_same
from ..ops.checks import check_type
from ..utils.checks import check_keywords
from ..utils.keywords import shows_keywords
from ..utils.memory import check_fits
from ..verifiers import RisingPlan, TrainingFree, Verifier
from .oracle import DenseOracle
from .refresh import KVRefresh
from .rollout import Chunk, rollout, start_video
from .sampler import Method
from .speculative import SpeculativeForcing

Prompt = TypeVar("Prompt")


@dataclass(frozen=True)
class Result:
    """A batch of generated videos: their latents, and how many steps each token took."""

    latents: Tensor  # float32 [B, C, F, H, W]
    depths: Tensor  # int64 [B, F, H/2, W/2], how often the generator computed each token; 0 in prefix frames
    chunk: int = LONGLIVE.chunk
    prefix_frames: int = 0  # the latent frames that came from `initial_latents`
    cheap_passes: float = 0  # per video: the passes of a method's predictor or drafter
    frames: Tensor | None = None  # from a Pipeline: uint8 [B, T, H, W, 3] on the CPU
    saturation: float | None = None  # with attention="int8": the share of the cache's numbers that did not fit

    @property
    def mean_steps(self) -> float:
        """The mean denoising steps per generated token, not counting the clean pass."""
        return int(self.depths.sum()) / self.depths[:, self.prefix_frames :].numel()

    @property
    def full_passes(self) -> float:
        """The denoising passes per video. A partial pass counts as its share of a chunk, and a clean pass as 0."""
        return int(self.depths.sum()) / self.depths[:, : self.chunk].numel()


class Stream(Iterator[Chunk], Generic[Prompt]):
    """An iterator over the chunks of a running video, whose prompt can be switched."""

    def __init__(self, chunks: abc.Generator[Chunk, None, None], switch: Callable[[Prompt], None]) -> None:
        self._chunks = chunks
        self._switch = switch
        self._running = threading.Lock()
        self._is_closed = False

    def __next__(self) -> Chunk:
        try:
            with self._running:
                if self._is_closed:
                    raise StopIteration
                return next(self._chunks)
        finally:
            if self._is_closed:  # by another thread, which could not wait for this chunk
                self.close()

    def switch(self, prompt: Prompt) -> None:
        """Use another prompt from the next chunk that starts. It may be called from any thread."""
        self._switch(prompt)

    def close(self) -> None:
        """End the video, and give its cache back. If another thread is making a chunk, that chunk is the last."""
        self._is_closed = True
        if self._running.acquire(blocking=False):
            try:
                self._chunks.close()
            finally:
                self._running.release()


class MethodOptions(TypedDict, total=False):
    mean_steps: float | None
    verifier: Verifier | None
    method: Method | None
    refresh: KVRefresh | None


class Options(MethodOptions, VideoOptions, total=False):
    """The keywords of `generate`."""


DEFAULTS = {field.name: field.default for field in fields(EngineConfig)} | {"seed": 0}


@shows_keywords(Options, DEFAULTS)
def generate(model: Generator, prompt_embeds: Prompts, **options: Unpack[Options]) -> Result:
    """Generate a batch of videos as latents. Tensors must be on the model's device.

    `frames` counts latent frames, whereas the commands' `--frames` counts video frames: `frames=21` is `--frames 81`.
    `size` is in latents too.

    prompt_embeds:    [B, L, text_dim], or {first frame: embeds} to switch prompts. One prompt serves a whole batch
    mean_steps:       mean denoising steps per token, not counting the first chunk. See `RisingPlan`
    verifier:         decides which tokens commit early, or with `mean_steps` only ranks them. Without either, every
                      token takes every step
    method:           a baseline from `specforce.methods`, in place of a verifier
    refresh:          a `KVRefresh`, which keeps committed tokens' keys and values fresh. It needs a verifier
    frames:           latent frames, a multiple of the chunk, with any prefix frames. By default those of `noise`, or 21
    size:             even (height, width) in latents. By default that of `noise` or `initial_latents`, or (60, 104)
    seed:             an int (video b gets seed + b), or one for each video
    noise:            [steps, B, C, F, H, W] in place of seeds, for the generated frames only. For a model that
                      draws noise once, `steps` is 1
    initial_latents:  prefix frames [B, C, F, H, W] to continue: whole chunks, or one frame and then whole chunks
    conditioning:     a world model's image and camera, from `specforce.world`. It sets the size, and the default length
    window:           which frames a chunk attends to
    schedule:         the denoising steps
    keep_sink:        at a prompt switch, keep the video's first frames as the sink. Else the window's oldest become it
    clean_pass:       False keeps the keys of each token's last step as history, which is faster and changes the result
    merge:            run each clean pass together with the next chunk's first step. The result is the same
    backend:          "auto", "triton" or "torch"
    attention:        the self-attention kernel: "auto", "triton", "hopper", "int8", "cudnn", "torch" or your own
    context:          context policies from `specforce.context`. They shorten what heads read, and change the result
    graphs:           replay passes as CUDA graphs. By default they are used wherever that is safe. See `warm_up`
    group:            a torch.distributed process group whose ranks all make this call, and all get the result
    """
    request, method = prepare(model, prompt_embeds, 21, options)
    check_result_fits(model, request)
    return collect(start_stream(model, request, method), request)


@shows_keywords(Options, DEFAULTS)
def stream(model: Generator, prompt_embeds: Prompts, **options: Unpack[Options]) -> Stream[Tensor]:
    """Generate a batch of videos, and yield each chunk as soon as its last token commits.

    The arguments are those of `generate`, and are checked by this call, not by the first `next`. `frames` counts latent
    frames, whereas the commands' `--frames` counts video frames. Without `frames` or `noise` the stream never ends.
    """
    return start_stream(model, *prepare(model, prompt_embeds, None, options))


def prepare(model: Generator, prompts: Prompts, default_frames: int | None, options: Any) -> tuple[Request, Method]:
    check_keywords("generate", options, Options.__annotations__)
    method = pop_method(options)
    return check_request(model, prompts, default_frames, **options), method


def with_defaults(defaults: dict[str, Any], options: Any) -> dict[str, Any]:
    """Return a call's keywords over the defaults, without the defaults that would conflict with them.

    A `method` drops the default verifier and its refresh. So does asking for every step: by `verifier=None`, or by
    `mean_steps=None` without a verifier. Passing `verifier` or `mean_steps` drops a default method.
    """
    if "verifier" in options:
        runs_every_step = options["verifier"] is None
    else:
        runs_every_step = "mean_steps" in options and options["mean_steps"] is None
    dropped = set()
    if options.get("method") or runs_every_step:
        dropped |= {"verifier", "refresh"}
    if options.keys() & {"verifier", "mean_steps"}:
        dropped.add("method")
    return {name: value for name, value in defaults.items() if name not in dropped} | options


def pop_method(options: Any) -> Method:
    """Take the `MethodOptions` out of a call's keywords."""
    return as_method(**{name: options.pop(name, None) for name in MethodOptions.__annotations__})


def as_method(
    verifier: Verifier | None,
    method: Method | None = None,
    refresh: KVRefresh | None = None,
    mean_steps: float | None = None,
) -> Method:
    check_type("verifier", verifier, Verifier | None, "None or an instance from specforce.verifiers")
    check_type("method", method, Method | None, "None or an instance from specforce.methods")
    if method is not None and verifier is not None:
        raise ValueError(f"a method takes the place of a verifier; got both {method!r} and {verifier!r}")
    if mean_steps is not None:
        if method is not None:
            raise ValueError(f"a method chooses its own steps; got both {method!r} and mean_steps={mean_steps!r}")
        verifier = RisingPlan(verifier or TrainingFree(), mean_steps)
    check_type("refresh", refresh, KVRefresh | None, "None or a specforce.KVRefresh")
    if refresh is not None and (verifier is None or verifier.reads_final):
        raise ValueError(f"refresh needs a verifier that leaves tokens out of passes; got {verifier or method!r}")
    if method is not None:
        return method
    return DenseOracle(verifier) if verifier and verifier.reads_final else SpeculativeForcing(verifier, refresh)


def start_stream(model: Generator, request: Request, method: Method) -> Stream[Tensor]:
    if request.config.ranks > 1:
        check_same({"the method": method}, request.config.group, model.device)
    method.check(model, request)
    chunks = rollout(start_video(model, request), request, method)
    return Stream(chunks, lambda prompt: request.switch(model, prompt))


def check_result_fits(model: Generator, request: Request, cure: str = "use stream") -> None:
    frames = request.frames or 0
    token_bytes = request.layout.traits.patch**2 * request.channels * 4 + 8  # float32 latents, and an int64 depth
    size = request.layout.batch * frames * request.layout.frame_tokens * token_bytes
    check_fits(size, model.device, f"a result of {frames} frames", cure)


def collect(chunks: Iterable[Chunk], request: Request) -> Result:
    """Run a finite stream to its end, and join its chunks into a `Result`."""
    layout = request.layout
    rows, columns = layout.grid
    total = request.frames or 0
    latent_shape = layout.batch, request.channels, total, *layout.size
    latents = torch.empty(latent_shape, dtype=torch.float32, device=layout.device)
    depths = torch.empty((layout.batch, total, rows, columns), dtype=torch.int64, device=layout.device)
    cheap_passes = 0.0
    saturation = None
    frames = []
    for chunk in chunks:
        span = slice(chunk.start, chunk.start + chunk.latents.shape[2])
        latents[:, :, span] = chunk.latents
        depths[:, span] = chunk.depths
        cheap_passes += chunk.cheap_passes
        saturation = chunk.saturation
        if chunk.frames is not None:
            frames.append(chunk.frames)
    pixels = torch.cat(frames, 1) if frames else None
    share = None if saturation is None else float(saturation)
    return Result(latents, depths, layout.window.chunk, request.prefix_frames, cheap_passes, pixels, share)
