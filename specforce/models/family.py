"""A family of models: all that the package needs of it beyond the engine's `Generator`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ..engine import FOUR_STEPS, LONGLIVE, Conditioning, Generator, Schedule, Window
from ..verifiers import TrainingFree
from .loading.hub import fetch_folder
from .loading.sources import Weights
from .units import WAN, Units

PROMPT_ROWS = 63  # of a benchmark's prompt: with the collapsed padding, 64 text keys
Shapes = dict[str, list[int]]  # of a checkpoint's tensors, by name
SCENES = (  # example prompts for a model whose picture and motion come from an image and a camera path
    "A quiet place in clear daylight, seen by a camera that moves smoothly.",
    "The same place on a windy day, with clouds, leaves and people in motion.",
)
TextEncoder = Callable[[Sequence[str]], Tensor]


class Terms(NamedTuple):
    """What one token costs, in multiply-adds, which for a linear layer are its weights."""

    block: int  # the linear layers of one block
    embedding: int = 0
    head: int = 0
    once: int = 0  # in each chunk, whatever its steps
    attentions: int = 1  # over the KV cache, in each block
    prefix_keys: int = 0  # which those also see
    text_keys: int = 0  # of cross-attention
    memory_pass: bool = False  # the whole history is encoded again for each chunk, in place of a clean pass


class Benchmark(NamedTuple):
    """shapes:  configs by name, for random weights
    frames:  a clip's least latent frames, by default
    plain_chunks:  from (model, prompt, frames, size, window, conditioning, wrap, schedule) to what `stream` gives
                   with seed 0 and no verifier, in plain PyTorch. It calls its blocks through `wrap(function)`
    """

    shapes: Mapping[str, Any] = {}
    terms: Callable[[Any], Terms] = lambda config: Terms(block=12 * config.dim**2)
    frames: int = 21
    plain_chunks: Callable[..., Iterator[Tensor]] | None = None


class Decoder(Protocol):
    """Pixels are [B, 3, T, H, W] in [-1, 1]. Each call takes the state that the one before returned, or None at a
    video's start, and must leave it unchanged.
    """

    def decode(self, latents: Tensor, state: Any) -> tuple[Tensor, Any]: ...


class Codec(Decoder, Protocol):
    """A decoder that also encodes the image or video that a video starts from."""

    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]: ...


@dataclass(frozen=True)
class Preset:
    """Where a model's weights are, and how it samples."""

    repo: str | None = None  # on Hugging Face
    file: str | None = None  # in it; None if the weights are the whole repository
    entry: str | None = None
    lora: str | None = None
    folder: Path | None = None  # inside this package
    config: Any = None  # the sizes of a published network
    window: Window = LONGLIVE
    schedule: Schedule = FOUR_STEPS
    size: tuple[int, int] = (60, 104)
    frames: int = 21
    units: Units = WAN
    patch: int = 2  # latents along a token's side
    verifier: TrainingFree = TrainingFree()  # noqa: RUF009 (it is frozen)
    epsilon: float = 0.24  # for the learned head and the oracle
    head_ratio: float = 1  # the head's later thresholds over its first
    calibrated: bool = False  # else the thresholds are the paper's, and a pipeline's default is a plan
    polynomial: tuple[float, float] | None = None  # TeaCache's, where the study of the caching methods fitted one
    prompts: tuple[str, ...] = ()  # examples, which the commands take by default
    quality: str | None = None  # module:function that scores frames against their prompt, for `eval` and SDVG
    drafter: str | None = None  # the preset that SDVG takes by default
    base: str = ""  # the repository that has the encoders and the VAE


@dataclass
class Parts:
    """What a family makes one pipeline's encoders and codec from."""

    model: Generator
    preset: Preset
    base: Path | None = None  # a local copy of the preset's
    keep_text_encoder: bool = False
    loaded: dict[str, Any] = field(default_factory=dict)  # whatever else the family keeps for this pipeline

    def folder(self, *names: str) -> Path:
        """The base, with these subfolders."""
        return self.base or fetch_folder(self.preset.base, [f"{name}/*" for name in names], "base")


class Family(ABC):
    """A new model is a subclass in a folder of its own, and an entry in `families.py`. Its history is in its traits."""

    network: ClassVar[type]  # a `Generator`, made from a config
    presets: ClassVar[Mapping[str, Preset]]
    default: ClassVar[Preset]  # the settings of a checkpoint that has no name
    benchmark: ClassVar[Benchmark] = Benchmark()
    downloads: ClassVar[Mapping[str, Sequence[str]]] = {}  # by repository, the files and folders of its parts
    has_camera: ClassVar[bool] = False  # it starts from an image and follows a path
    size_follows_image: ClassVar[bool] = False  # unless a call gives one

    @abstractmethod
    def owns(self, config: object) -> bool: ...

    @abstractmethod
    def read_config(self, weights: Weights, shapes: Shapes, num_heads: int | None) -> Any:
        """That of a checkpoint; None if it is another family's."""

    @abstractmethod
    def checkpoint_views(self, model: Any) -> AbstractContextManager[dict[str, Tensor]]:
        """The model's weights under a checkpoint's names. Writing to one loads it."""

    def stored_shape(self, name: str, view: Tensor) -> list[int]:
        return list(view.shape)

    def configured_window(self, config: Path) -> dict[str, Any]:
        """The fields of `Window` that a checkpoint's config.json sets."""
        return {}

    def fitted(self, preset: Preset, config: Any) -> Preset:
        """The preset for a network of this config, whose latents may stand for other pixels than the preset's own."""
        return preset

    def base_beside(self, checkpoint: Path) -> Path | None:
        """The base, if a checkpoint's folder is one too."""
        return None

    @abstractmethod
    def text_encoder(self, parts: Parts) -> TextEncoder: ...

    @abstractmethod
    def codec(self, parts: Parts) -> Codec: ...

    def small_decoder(self, name: str | Path, device: torch.device, dtype: torch.dtype) -> Any:
        """What `decoder=` names in place of the codec: "tiny", or a file."""
        raise ValueError(f"a tiny decoder is for Wan's latents, and {type(self).__name__} has others; got {name}")

    def camera(self, path: Any, frames: int | None, chunk: int, intrinsics: Any = None, image_size: Any = None) -> Any:
        """A path that has `frames`, from a caller's text, file or path. It must cover those that are asked for."""
        raise ValueError("a camera path is for a world model")

    def random_camera(self, seed: int, frames: int) -> str:
        raise ValueError("a camera path is for a world model")

    def scene(self, parts: Parts, image: Tensor, camera: Any, size: Any, codec: Callable[[], Codec]) -> Conditioning:
        """From an image, uint8 [H, W, 3], and what `camera` returned. `size` may be None."""
        raise NotImplementedError

    def random_scene(self, model: Any, frames: int, size: tuple[int, int], chunk: int) -> Conditioning | None:
        """Conditioning for a benchmark."""
        return None
