"""A generator with its text encoder, its VAE and its settings."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..engine import Request, Schedule, Window, blank_request
from ..methods.catalogue import Target
from ..methods.recipe import Recipe
from ..models import load_model
from ..models.families import PRESETS, family_of, family_of_preset
from ..models.family import Codec, Decoder, Parts, Preset
from ..models.loading.hub import check_published
from ..models.loading.lora import Loras
from ..models.loading.sources import Source
from ..models.offloading import OffloadedEncoder, video_bytes
from ..sampling.generate import (
    Options,
    Result,
    Stream,
    check_result_fits,
    collect,
    prepare,
    start_stream,
    with_defaults,
)
from ..sampling.sampler import Method
from ..utils.arithmetic import round_up
from ..utils.checks import check_keywords
from ..utils.codec_output import to_pixels
from ..utils.inputs import watching_reads
from ..utils.memory import check_fits, usable_device
from ..verifiers import Learned, Verifier
from . import demo as demo  # importing it adds its presets
from .decoding import decoded
from .media import leading_frames, read_image
from .recipes import HEAD, REFRESH_MAPS, default_verifier, recipe_keywords, shipped, target_for
from .streams import Engine
from .weights import checkpoint_schedule, checkpoint_window, known_preset, local_checkpoint, preset_weights

PICTURES = ("image", "video", "camera", "leading_frame")  # the keywords of a call that `generate` lacks
MAX_PROMPT = 100_000  # characters, which is far more than a model's tokens hold
DECODERS = ("wan", "tiny")
LOADING = ("entry", "num_heads", "lora_alpha", "precision")
Prompt = str | Sequence[str] | Tensor  # one text for all videos, one per video, or embeddings
PathLike = str | os.PathLike[str]


class Pipeline:
    """A text-to-video pipeline: a generator with its text encoder and its codec (the VAE).

    The attributes `window`, `size`, `frames`, `schedule` and `verifier` are each call's defaults; `size` and `frames`
    are in latents. The text encoder and the codec are loaded when first needed. Assign to either to use your own.
    """

    def __init__(
        self, model: Any, preset: Preset, name: str, base: Path | None = None, keep_text_encoder: bool = False
    ) -> None:
        self.model = model
        self.preset = preset
        self.name = name
        self.base = base
        self.family = (family_of_preset(name) if preset is PRESETS.get(name) else None) or family_of(model)
        self._parts = Parts(model, preset, base, keep_text_encoder)
        self.window = preset.window
        self.size = preset.size
        self.frames = preset.frames
        self.schedule = preset.schedule
        self.verifier: Verifier | None = default_verifier(preset)
        self.head = shipped(preset, HEAD)  # the shipped weights for `Learned`, if any
        self.refresh_maps = shipped(preset, REFRESH_MAPS)  # the shipped maps for `KVRefresh`, if any
        self.prompts = preset.prompts
        self.recipe: Recipe | None = None
        self._chosen: dict[str, Any] = {}  # the recipe, as keywords of a call
        # Files and folders that no command may overwrite.
        self.sources = [folder for folder in (base, preset.folder) if folder]
        self.decoder_file: Path | None = None  # the tiny decoder's weights, if `from_pretrained` loaded any

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        weights: Source | None = None,
        lora: Loras | None = None,
        base: PathLike | None = None,
        keep_text_encoder: bool = False,
        decoder: PathLike = "wan",
        window: Window | None = None,
        schedule: Schedule | None = None,
        recipe: PathLike | None = None,
        other_weights: bool = False,
        **loading: Any,
    ) -> "Pipeline":
        """Load a preset by name, or a checkpoint by path. An unknown checkpoint needs `window` and `schedule`.

        dtype:              by default bfloat16 on a GPU and float32 on a CPU
        weights:            a local copy or live module, in place of the preset's downloads (its LoRA included)
        lora:               a LoRA, a pair (LoRA, strength), or a list of either. They join the preset's own, unless
                            one is "none" or a file with a `generator_lora` entry
        base:               a diffusers folder with tokenizer/, text_encoder/ and vae/, or Wan's own repository.
                            For HY-WorldPlay it is HunyuanVideo 1.5's diffusers folder
        keep_text_encoder:  always leave the text encoder on the GPU. By default it stays while there is room
        decoder:            "wan" for the VAE, "tiny" for the much faster and softer taew2_1, or a file of that kind
        window, schedule:   what the checkpoint was trained with, in place of the defaults
        recipe:             from `specforce calibrate`, for these weights unless `other_weights`. Keywords override it
        loading:            `entry`, `num_heads`, `lora_alpha` and `precision`, for `load_model`
        """
        own_keywords = list(inspect.signature(Pipeline.from_pretrained).parameters)[1:-1]
        check_keywords("from_pretrained", loading, (*own_keywords, *LOADING))
        device = usable_device(device)
        dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
        base = None if base is None else Path(base).expanduser()
        if base and not base.is_dir():
            raise FileNotFoundError(f"base must be a folder with tokenizer/, text_encoder/ and vae/; got {base}")
        small = _small_decoder(decoder)
        chosen = None if recipe is None else Recipe.load(recipe)
        label = known = name.lower() if isinstance(name, str) else ""
        if label not in PRESETS:
            weights = checkpoint = local_checkpoint(name, weights)
            label = checkpoint.resolve().name
            known = known_preset(checkpoint) or ""
        preset = PRESETS.get(known, Preset())
        family = family_of_preset(known)

        # All that can fail comes before the generator, which takes long to fetch and load.
        codec = family.small_decoder(small, device, dtype) if family and small else None
        if family and preset.repo and weights is None and base is None:
            check_published(preset.repo, preset.file, family.downloads)
        if device.type == "cpu" and torch.cuda.is_available() and not preset.folder:
            cure = 'pass device="cuda" (--device cuda)'
            warnings.warn(f"{name} is loading on the CPU, though there is a GPU: to use it, {cure}", stacklevel=2)
        weights, loras = preset_weights(known, preset, weights, lora)
        usual = {"entry": preset.entry, "precision": chosen.precision if chosen else "native"}
        loading = usual | {key: value for key, value in loading.items() if value is not None}
        read: list[Path] = []
        with watching_reads(read.append):
            model = load_model(weights, loras, device, dtype, **loading)

        if family is None:
            family = family_of(model)
            preset = family.default
            base = base or family.base_beside(checkpoint)
        elif not family.owns(model.config):
            raise ValueError(f"the weights do not fit the preset {known}: they are a {type(model).__name__} network")
        is_known = bool(known) or preset in family.presets.values()  # a family with one preset knows its checkpoints
        pipe = cls(model, family.fitted(preset, model.config), label, base, keep_text_encoder)
        pipe.sources += read
        pipe.window = window or checkpoint_window(family, weights, preset.window if is_known else None)
        pipe.schedule = schedule or checkpoint_schedule(weights, preset.schedule if is_known else None)
        if chosen:
            pipe.recipe = chosen
            pipe.sources.append(chosen.path)
            pipe._chosen = recipe_keywords(chosen, pipe.target, other_weights)
            pipe.verifier = pipe._chosen["verifier"]
        if small:
            codec = codec or family.small_decoder(small, device, dtype)
            pipe.codec = pipe._checked(codec)
            pipe.decoder_file = codec.path
            pipe.sources += filter(None, [codec.path])
        return pipe

    @property
    def target(self) -> Target:
        """The model and defaults that a method spec is built for."""
        target = target_for(self.model, self.preset, self.schedule)
        return replace(target, verifier=self.verifier, head=self.head, refresh_maps=self.refresh_maps)

    @property
    def follows_recipe(self) -> bool:
        """Whether `verifier` is still the one that the recipe set."""
        return self.recipe is not None and self.verifier is self._chosen["verifier"]

    @cached_property
    def text_encoder(self) -> Callable[[Sequence[str]], Tensor]:
        """The function from prompts to embeddings [B, L, text_dim], loaded on first use.

        Assign to it to use your own.
        """
        encoder = self.family.text_encoder(self._parts)
        if isinstance(encoder, OffloadedEncoder):
            frames = None if self.window.size else round_up(self.frames, self.window.chunk)
            usual = blank_request(self.model, 1, frames=frames, size=self.size, window=self.window, graphs=False)
            encoder.leave_room(video_bytes(self.model, usual.layout))
        return encoder

    @cached_property
    def codec(self) -> Decoder:
        """The decoder from latents to pixels, loaded on first use. Assign to it to use your own."""
        return self._own_codec

    def _encoding_codec(self) -> Any:
        """Return the codec, or the model's own VAE if the codec cannot encode."""
        return self.codec if hasattr(self.codec, "encode") else self._own_codec

    @cached_property
    def _own_codec(self) -> Codec:
        return self._checked(self.family.codec(self._parts))

    def _checked(self, codec: Any) -> Any:
        own = self.model.config.out_dim
        if (channels := getattr(codec, "channels", own)) != own:
            raise ValueError(f"{type(codec).__name__} must have the model's {own} channels; got {channels}")
        return codec

    def learned_verifier(self, path: PathLike | None = None, *, other_weights: bool = False) -> Learned:
        """Return a `Learned` verifier with this model's thresholds, from the head at `path` or the demo's own."""
        if (path := path or self.head) is None:
            raise ValueError(f"{self.name} ships no head: give the path of one from `specforce train-verifier`")
        return Learned(path, self.preset.epsilon, self.preset.head_ratio, other_weights=other_weights)

    def encode_prompt(self, prompt: Prompt) -> Tensor:
        """Return the prompt's embeddings [B, L, text_dim], on the model's device. A tensor is returned as it is."""
        if isinstance(prompt, Tensor):
            return prompt
        texts = [prompt] if isinstance(prompt, str) else prompt
        if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
            raise TypeError(f"a prompt must be text, a list with one per video, or embeddings; got {prompt!r}")
        if (longest := max(map(len, texts))) > MAX_PROMPT:
            raise ValueError(f"a prompt must have at most {MAX_PROMPT:,} characters; got {longest:,}")
        return self.text_encoder(texts).to(self.model.device)

    def encode_each(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """Return `encode_prompt` of each prompt, moving the text encoder to the GPU only once if it fits there."""
        texts = [prompt for prompt in prompts if not isinstance(prompt, Tensor)]
        encoder = self.text_encoder if len(texts) > 1 else None
        with encoder.visit() if isinstance(encoder, OffloadedEncoder) else nullcontext():
            return [self.encode_prompt(prompt) for prompt in prompts]

    def _by_frame(self, prompt: Prompt | Mapping[int, Prompt]) -> dict[int, Tensor]:
        prompts = dict(prompt) if isinstance(prompt, Mapping) else {0: prompt}
        return dict(zip(prompts, self.encode_each(list(prompts.values())), strict=True))

    def __call__(self, prompt: Prompt | Mapping[int, Prompt], **options: Any) -> Result:
        """Generate a video and decode it. Takes the keywords of `specforce.generate`, and those below.

        `frames` and `size` are in latents, not video frames and pixels. For Wan, `frames=21` gives 81 video frames,
        which the command line asks for as `--frames 81`.

        image:          a file, a PIL image or uint8 [H, W, 3]: an image to start from, or a world model's scene
        video:          a file or uint8 [T, H, W, 3] to continue. `frames` includes it
        camera:         a world model's `Camera`, or actions such as "forward 50, yaw-left 50". HY-WorldPlay takes a
                        pose string such as "w-3, right-8", a pose file or a `PosePath`
        leading_frame:  make the image, or the video's first frame, a chunk of its own; `frames` is 1 + whole chunks
        """
        request, method = self.request(prompt, self.frames, **options)
        check_result_fits(self.model, request)
        self.check_pixels_fit(request)
        codec = self.codec
        return collect(decoded(start_stream(self.model, request, method), codec, self.model.device), request)

    def stream(self, prompt: Prompt | Mapping[int, Prompt], **options: Any) -> Stream[Prompt]:
        """Yield each chunk with its decoded frames, without end unless `frames` is given.

        The keywords are those of calling the pipeline. So `frames` counts latent frames: for Wan, `frames=21` gives the
        81 video frames of the command line's `--frames 81`.
        """
        request, method = self.request(prompt, None, **options)
        codec = self.codec

        def switch(prompt: Prompt) -> None:
            request.switch(self.model, self.encode_prompt(prompt), _texts(prompt, request))

        return Stream(decoded(start_stream(self.model, request, method), codec, self.model.device, live=True), switch)

    def engine(self, **options: Any) -> Engine:
        """Return an engine for many live streams, with text in and frames out.

        The keywords are `specforce.Engine`'s.
        """
        return PipelineEngine(self, **{"size": self.size} | self._with_defaults(options))

    def request(self, prompt: Any, default_frames: int | None, **options: Any) -> tuple[Request, Method]:
        """Encode and check a call's arguments, and return the request and the method that would run."""
        check_keywords("a pipeline's call", options, (*Options.__annotations__, *PICTURES))
        options = self._with_defaults(options)
        self._encode_pictures(options)
        if all(options.get(name) is None for name in ("size", "noise", "initial_latents", "conditioning")):
            options["size"] = self.size

        prompts = dict(prompt) if isinstance(prompt, Mapping) else {0: prompt}
        request, method = prepare(self.model, self._by_frame(prompts), default_frames, options)
        for start, tensor in request.prompts.items():
            latest = max(frame for frame in prompts if frame <= start)
            request.texts[tensor] = _texts(prompts[latest], request)
        encoder = vars(self).get("text_encoder")  # `vars` avoids loading it
        if isinstance(encoder, OffloadedEncoder):
            encoder.leave_room(video_bytes(self.model, request.layout))
        return replace(request, codec=lambda: self.codec), method

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        defaults = {"window": self.window, "schedule": self.schedule}
        if options.get("recipe"):  # only `engine` takes a recipe, which replaces the pipeline's
            return with_defaults(defaults, options)
        own = {} if self.follows_recipe else {"verifier": self.verifier}
        keywords = with_defaults(defaults | with_defaults(self._chosen, own), options)
        if self.recipe and self.follows_recipe and not options.keys() & {"verifier", "method", "mean_steps"}:
            self.recipe.check_steps(getattr(keywords["schedule"], "later_steps", self.schedule.later_steps))
        return keywords

    def _encode_pictures(self, options: dict[str, Any]) -> None:
        """Replace `image`, `video` and `camera` in a call's keywords with `conditioning` or `initial_latents`."""
        image, video, camera, leading_frame = (options.pop(name, None) for name in PICTURES)
        family = self.family
        if leading_frame and (family.has_camera or (image is None and video is None)):
            raise ValueError("leading_frame (--leading-frame) needs an image or a video, and no world model")
        size = options.get("size") or (None if family.size_follows_image else self.size)
        chunk = options["window"].chunk
        if family.has_camera and options.get("conditioning") is None:
            if image is None or camera is None or video is not None:
                raise ValueError("a world model needs an image and a camera path, and takes no video")
            camera = family.camera(camera, options.get("frames"), chunk)
            image = read_image(image)[0]
            options["conditioning"] = family.scene(self._parts, image, camera, size, self._encoding_codec)
        elif camera is not None:
            raise ValueError("a camera path is for a world model, and takes the place of conditioning")
        elif image is not None or video is not None:
            if sum(x is not None for x in (image, video, options.get("initial_latents"))) > 1:
                raise ValueError("give only one of image, video and initial_latents")
            frames = leading_frames(image, video, size or self.size, self.preset.units, chunk, leading_frame)
            latents, _ = self._encoding_codec().encode(to_pixels(frames[None]), None)
            options["initial_latents"] = latents.to(self.model.device)

    def check_pixels_fit(self, request: Request, cure: str = "use stream") -> None:
        """Raise if the request's decoded frames would not fit in host memory. The message suggests `cure`."""
        units = self.preset.units
        frame_bytes = 3 * request.layout.frame_tokens * (request.layout.traits.patch * units.pixels) ** 2
        size = request.layout.batch * units.video_frames(request.frames or 0) * frame_bytes
        check_fits(2 * size, torch.device("cpu"), f"the pixels of {request.frames} latent frames", cure)


class PipelineEngine(Engine):
    """The engine that `Pipeline.engine` returns. Prompts may be text, and each stream's chunks are decoded."""

    def __init__(self, pipe: Pipeline, **options: Any) -> None:
        codec = pipe.codec
        super().__init__(pipe.model, **options)
        self._pipe = pipe
        self._codec = codec

    def add(self, prompt: Any, seed: int = 0, frames: int | None = None, *, conditioning: Any = None) -> int:
        self._table.check_room()  # before the text encoder runs
        return super().add(self._pipe._by_frame(prompt), seed, frames, conditioning=conditioning)

    def switch(self, id: int, prompt: Prompt) -> None:
        super().switch(id, self._pipe.encode_prompt(prompt))


def _small_decoder(decoder: PathLike) -> str | Path | None:
    """Parse `decoder=`: return "tiny", a file, or None for the model's own decoder."""
    if not isinstance(decoder, str | os.PathLike):
        raise TypeError(f"decoder must be 'wan', 'tiny' or a path; got {type(decoder).__name__}. Assign to pipe.codec")
    if isinstance(decoder, str) and decoder.lower() in DECODERS:
        return None if decoder.lower() == "wan" else "tiny"
    if not (file := Path(decoder).expanduser()).is_file():
        raise FileNotFoundError(f"decoder must be wan, tiny or a tiny decoder's file; got {decoder}")
    return file


def _texts(prompt: Prompt, request: Request) -> list[str] | None:
    if isinstance(prompt, Tensor):
        return None
    texts = [prompt] if isinstance(prompt, str) else list(prompt)
    return texts * (request.layout.batch // len(texts))
