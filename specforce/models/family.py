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

PROMPT_ROWS = 63  # tokens in a benchmark's prompt; with the collapsed padding, that makes 64 text keys
Shapes = dict[str, list[int]]  # a checkpoint's tensor shapes, by name
SCENES = (  # example prompts for a model whose picture and motion come from an image and a camera path
    "A quiet place in clear daylight, seen by a camera that moves smoothly.",
    "The same place on a windy day, with clouds, leaves and people in motion.",
)
TextEncoder = Callable[[Sequence[str]], Tensor]


class Terms(NamedTuple):
    """The cost of one token in multiply-adds, which for a linear layer is its number of weights."""

    block: int  # the linear layers of one block
    embedding: int = 0
    head: int = 0
    once: int = 0  # once per chunk, whatever its steps
    attentions: int = 1  # attentions over the KV cache in each block
    prefix_keys: int = 0  # further keys that those attentions see
    text_keys: int = 0  # keys in cross-attention
    memory_pass: bool = False  # the whole history is encoded again for each chunk, in place of a clean pass


class Benchmark(NamedTuple):
    """A family's part in `specforce bench`.

    shapes:        configs by name, for random weights
    terms:         maps a config to the cost of one token
    frames:        a clip's default number of latent frames, before rounding up to whole chunks
    plain_chunks:  the plain PyTorch baseline. It takes (model, prompt, frames, size, window, conditioning, wrap,
                   schedule), and yields what `stream` does with seed 0 and no verifier. It calls its blocks through
                   `wrap(function)`
    """

    shapes: Mapping[str, Any] = {}
    terms: Callable[[Any], Terms] = lambda config: Terms(block=12 * config.dim**2)
    frames: int = 21
    plain_chunks: Callable[..., Iterator[Tensor]] | None = None


class Decoder(Protocol):
    """A decoder from latents to pixels [B, 3, T, H, W] in [-1, 1].

    Each call takes the state that the previous call returned, or None at a video's start, and must not modify it.
    """

    def decode(self, latents: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return the pixels of latents [B, C, F, H, W], and the state for the next call."""


class Codec(Decoder, Protocol):
    """A decoder that also encodes the image or video that a video starts from."""

    def encode(self, pixels: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return the latents of pixels [B, 3, T, H, W], and the state for the next call."""


@dataclass(frozen=True)
class Preset:
    """A named model: where its weights are, and how it samples. `size` and `frames` are in latents."""

    repo: str | None = None  # on Hugging Face
    file: str | None = None  # a file in `repo`; None if the weights are the whole repository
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
    epsilon: float = 0.24  # the threshold of the learned verifier and the oracle
    head_ratio: float = 1  # the learned verifier's later thresholds over its first
    calibrated: bool = False  # if False, the thresholds are the paper's, and a pipeline defaults to a step plan
    polynomial: tuple[float, float] | None = None  # TeaCache's, where the study of the caching methods fitted one
    prompts: tuple[str, ...] = ()  # examples, which the commands take by default
    quality: str | None = None  # module:function that scores frames against their prompt, for `eval` and SDVG
    drafter: str | None = None  # the preset that SDVG takes by default
    base: str = ""  # the repository that has the encoders and the VAE


@dataclass
class Parts:
    """The inputs from which a family builds one pipeline's encoders and codec."""

    model: Generator
    preset: Preset
    base: Path | None = None  # a local copy of the preset's base repository
    keep_text_encoder: bool = False
    loaded: dict[str, Any] = field(default_factory=dict)  # whatever else the family keeps for this pipeline

    def folder(self, *names: str) -> Path:
        """Return the base folder, downloading these subfolders if there is no local copy."""
        return self.base or fetch_folder(self.preset.base, [f"{name}/*" for name in names], "base")


class Family(ABC):
    """A family of models: how to load its checkpoints, and its encoders, codec and presets.

    A new model is a subclass in a folder of its own, and an entry in `families.py`. How it keeps its history is set by
    the network's `Traits`, not here.
    """

    network: ClassVar[type]  # a `Generator`, made from a config
    presets: ClassVar[Mapping[str, Preset]]
    default: ClassVar[Preset]  # the settings of a checkpoint that matches no preset
    benchmark: ClassVar[Benchmark] = Benchmark()
    downloads: ClassVar[Mapping[str, Sequence[str]]] = {}  # by repository, the files and folders of its parts
    has_camera: ClassVar[bool] = False  # a world model, which starts from an image and follows a camera path
    size_follows_image: ClassVar[bool] = False  # the video's size follows the image's, unless a call gives one

    @abstractmethod
    def owns(self, config: object) -> bool:
        """Return whether a network's config belongs to this family."""

    @abstractmethod
    def read_config(self, weights: Weights, shapes: Shapes, num_heads: int | None) -> Any:
        """Return a checkpoint's config, or None if the checkpoint is another family's."""

    @abstractmethod
    def checkpoint_views(self, model: Any) -> AbstractContextManager[dict[str, Tensor]]:
        """Return a context manager for views of the weights under a checkpoint's names. Writing to a view loads it."""

    def stored_shape(self, name: str, view: Tensor) -> list[int]:
        """Return the shape in which a checkpoint stores the tensor `name`. By default it is the view's."""
        return list(view.shape)

    def configured_window(self, config: Path) -> dict[str, Any]:
        """Return the fields of `Window` that a checkpoint's config.json sets."""
        return {}

    def fitted(self, preset: Preset, config: Any) -> Preset:
        """Return the preset adjusted for this config, whose latents may cover another number of pixels."""
        return preset

    def base_beside(self, checkpoint: Path) -> Path | None:
        """Return the checkpoint's folder if it can also serve as the base folder, else None."""
        return None

    @abstractmethod
    def text_encoder(self, parts: Parts) -> TextEncoder:
        """Load the text encoder: a function from prompts to embeddings [B, L, text_dim]."""

    @abstractmethod
    def codec(self, parts: Parts) -> Codec:
        """Load the codec between pixels and latents, which is usually the VAE."""

    def small_decoder(self, name: str | Path, device: torch.device, dtype: torch.dtype) -> Any:
        """Load the fast decoder that `decoder=` names in place of the codec: "tiny", or a file."""
        raise ValueError(f"a tiny decoder is for Wan's latents, and {type(self).__name__} has others; got {name}")

    def camera(self, path: Any, frames: int | None, chunk: int, intrinsics: Any = None, image_size: Any = None) -> Any:
        """Return a camera path from a caller's text, file or path.

        Its attribute `frames` must cover those asked for.
        """
        raise ValueError("a camera path is for a world model")

    def random_camera(self, seed: int, frames: int) -> str:
        """Return a seeded random camera path of `frames` latent frames, as text that `camera` accepts."""
        raise ValueError("a camera path is for a world model")

    def scene(self, parts: Parts, image: Tensor, camera: Any, size: Any, codec: Callable[[], Codec]) -> Conditioning:
        """Return the conditioning for an image, uint8 [H, W, 3], and a path from `camera`. `size` may be None."""
        raise NotImplementedError

    def random_scene(self, model: Any, frames: int, size: tuple[int, int], chunk: int) -> Conditioning | None:
        """Return random conditioning for a benchmark, or None if the model takes none."""
        return None
