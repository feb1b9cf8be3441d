"""The decoder that a benchmark or a profile runs."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ..models.families import PRESETS
from ..models.family import Decoder
from ..models.wan.decoder import WanDecoder
from ..models.wan.tiny_decoder import LATENT_CHANNELS, TinyDecoder, random_decoder
from ..models.wan.vae_weights import decoder_dtype
from ..pipeline import Pipeline

NAMES = {"wan": "Wan VAE, random weights", "tiny": "tiny, random weights", "own": "the model's own", "none": None}
SMALL_VAE = {"base_dim": 16}  # for the small shapes, narrowed by the same factor as their generator


class DecoderChoice:
    """The decoder of a benchmark. It loads on first use, so that the generator's peak memory can be measured alone.

    asked:  wan, tiny, own, none or a TAEHV file. By default, the decoder that `generate` would use
    shape:  the name of the generator's shape, if its weights are random
    """

    def __init__(self, pipe: Pipeline, asked: str | None, shape: str = "") -> None:
        self.pipe = pipe
        self.device = pipe.model.device
        is_dry = self.device.type == "meta"
        self.dtype = decoder_dtype(self.device, pipe.model.dtype)
        self.kind = str(asked or _usual_decoder(pipe)).lower()
        self.name = NAMES.get(self.kind, Path(asked or "").name)
        self.sizes: dict[str, Any] = {}
        if self.kind == "wan" and not asked and shape.startswith("small"):
            self.sizes = SMALL_VAE
            self.name = "Wan VAE at a sixth of its width, random weights"

        channels = pipe.model.config.out_dim
        if self.kind not in ("own", "none") and channels != LATENT_CHANNELS:
            raise ValueError(f"a decoder takes latents of {LATENT_CHANNELS} channels; this model's have {channels}")
        if self.kind == "own" and is_dry and not pipe.preset.folder:
            raise ValueError("an estimate loads no weights, so its decoder is wan, tiny or a file; got own")
        if asked and self.kind not in NAMES:
            if not Path(asked).expanduser().is_file():
                raise ValueError(f"a decoder must be none, own, wan, tiny or a TAEHV file; got {asked}")
            loaded = TinyDecoder.load(asked, "cpu" if is_dry else self.device, self.dtype)
            self.codec = random_decoder(self.device, self.dtype) if is_dry else loaded

    @cached_property
    def codec(self) -> Decoder:
        if self.kind == "tiny":
            return random_decoder(self.device, self.dtype)
        return self.wan_decoder() if self.kind == "wan" else self.pipe.codec

    def wan_decoder(self, winograd: bool | None = None) -> WanDecoder:
        return WanDecoder.random(self.device, self.dtype, winograd=winograd, **self.sizes)


def _usual_decoder(pipe: Pipeline) -> str:
    """Name the decoder of `generate`. Random weights stand in for Wan's, so that nothing more is downloaded."""
    if pipe.preset.folder:
        return "own"
    if pipe.model.config.out_dim == LATENT_CHANNELS:
        return "wan"
    return "own" if pipe.name in PRESETS and pipe.model.device.type != "meta" else "none"
