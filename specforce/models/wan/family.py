"""LongLive, Self-Forcing and Causal-Forcing: their presets, encoders and decoders."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...engine import Window
from ...verifiers import TrainingFree
from ..family import Codec, Family, Parts, Preset, Shapes
from ..loading.hub import fetch_file
from ..loading.sources import Weights
from ..units import WAN, WAN_2_2
from . import checkpoint
from .benchmark import BENCHMARK
from .checkpoint import checkpoint_views
from .decoder import WanDecoder
from .network import Wan, WanConfig
from .parts import PARTS, find_part, has_part
from .text import TextEncoder
from .tiny_decoder import TinyDecoder
from .vae import WanVae
from .vae_weights import decoder_dtype, read_config, uncovered

WAN_2_2_CHANNELS = 48
BASE = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
TEXT_ENCODER = ("Wan-AI/Wan2.1-T2V-1.3B", PARTS["text_encoder"])  # in bfloat16, and so half the size of the base's
TINY_DECODER = ("lightx2v/Autoencoders", "taew2_1.safetensors")  # a copy; its author publishes on GitHub

PROMPTS = (  # from a still camera on a quiet scene to a whole picture in motion
    "An old potter shapes a bowl on a slow wheel in a sunlit workshop. The camera does not move.",
    "Steam rises from a cup of tea beside a rainy window at dusk, in close-up.",
    "A red fox trots across a snowy clearing while the camera pans to follow it.",
    "A drone flies fast and low along a rocky coast as waves break beneath it.",
    "A handheld camera pushes through a crowded night market full of lanterns and smoke.",
    "Two dancers spin across a ballroom, and the camera circles them.",
)
UNNAMED = Preset(prompts=PROMPTS, base=BASE)
PUBLISHED = replace(UNNAMED, config=WanConfig(), entry="generator")
LONGLIVE = replace(
    PUBLISHED, repo="Efficient-Large-Model/LongLive-1.3B", file="models/longlive_base.pt", lora="models/lora.pt"
)
SELF_FORCING = replace(
    PUBLISHED,
    repo="gdhe17/Self-Forcing",
    file="checkpoints/self_forcing_dmd.pt",
    entry="generator_ema",
    window=Window(3, 0, 21),
    polynomial=(0.611279, -0.168851),
)
CAUSAL_FORCING = replace(
    PUBLISHED,
    repo="zhuhz22/Causal-Forcing",
    file="chunkwise/causal_forcing.pt",
    window=Window(3, 0, 21),
    polynomial=(0.807724, -0.413696),
)
FRAMEWISE = replace(
    CAUSAL_FORCING, file="framewise/causal_forcing.pt", entry="generator_ema", window=Window(1, 0, 21), polynomial=None
)


class WanFamily(Family):
    network = Wan
    default = UNNAMED
    benchmark = BENCHMARK
    downloads = {BASE: ("tokenizer", "vae"), TEXT_ENCODER[0]: TEXT_ENCODER[1:]}
    presets = {
        "longlive": LONGLIVE,
        "longlive-30s": replace(LONGLIVE, frames=120, verifier=TrainingFree(0.357, 0.235)),
        "self-forcing": SELF_FORCING,
        "causal-forcing": CAUSAL_FORCING,
        "causal-forcing-framewise": FRAMEWISE,
    }

    def owns(self, config: object) -> bool:
        return isinstance(config, WanConfig) and config.camera == self.has_camera

    def read_config(self, weights: Weights, shapes: Shapes, num_heads: int | None) -> WanConfig | None:
        return checkpoint.read_config(weights, shapes, num_heads, self.has_camera)

    def checkpoint_views(self, model: Any) -> AbstractContextManager[dict[str, Tensor]]:
        return nullcontext(checkpoint_views(model))

    def configured_window(self, config: Path) -> dict[str, Any]:
        return checkpoint.read_window(config)

    def fitted(self, preset: Preset, config: Any) -> Preset:
        if config.out_dim != WAN_2_2_CHANNELS or preset.units != WAN:
            return preset
        height, width = (side * WAN.pixels // WAN_2_2.pixels for side in preset.size)
        return replace(preset, units=WAN_2_2, size=(height, width))

    def base_beside(self, checkpoint: Path) -> Path | None:
        return checkpoint if has_part(checkpoint, "vae") else None

    def text_encoder(self, parts: Parts) -> Any:
        model = parts.model
        tokenizer = find_part(parts.folder("tokenizer"), "tokenizer")
        weights = find_part(parts.base, "text_encoder") if parts.base else fetch_file(*TEXT_ENCODER, "base")
        limit = model.config.text_len
        return TextEncoder(tokenizer, weights, model.device, model.dtype, limit, parts.keep_text_encoder)

    def codec(self, parts: Parts) -> Codec:
        source = find_part(parts.folder("vae"), "vae")
        model = parts.model
        if uncovered(read_config(source)):
            return WanVae.load(source, model.device, model.dtype)
        return WanDecoder.load(source, model.device, decoder_dtype(model.device, model.dtype))

    def small_decoder(self, name: str | Path, device: torch.device, dtype: torch.dtype) -> TinyDecoder:
        file = fetch_file(*TINY_DECODER, "decoder") if name == "tiny" else name
        return TinyDecoder.load(file, device, decoder_dtype(device, dtype))
