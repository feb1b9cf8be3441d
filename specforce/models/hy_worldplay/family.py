"""HY-WorldPlay: its preset, its encoders and its scenes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...engine import check_size
from ...utils.codec_output import to_pixels
from ..family import SCENES, Codec, Family, Parts, Preset, Shapes
from ..loading.sources import Weights
from ..poses import check_covers
from ..units import Units
from .benchmark import BENCHMARK
from .checkpoint import checkpoint_views, read_config
from .config import WorldPlayConfig
from .encoders import IMAGE_PARTS, TEXT_PARTS, HunyuanImageEncoder, HunyuanTextEncoder, HunyuanVae, covering
from .memory import WINDOW
from .network import WorldPlay
from .scene import PosedScene, PosePath, random_pose_string

HUNYUAN = Units(pixels=16, stride=4, fps=24)
WORLDPLAY = Preset(
    "tencent/HY-WorldPlay",
    "ar_distilled_action_model/model.safetensors",
    config=WorldPlayConfig(),
    window=WINDOW,
    size=(30, 52),
    frames=32,
    units=HUNYUAN,
    patch=1,
    prompts=SCENES,
    base="hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v",
)


class WorldPlayFamily(Family):
    network = WorldPlay
    default = WORLDPLAY
    presets = {"hy-worldplay": WORLDPLAY}
    benchmark = BENCHMARK
    downloads = {WORLDPLAY.base: (*TEXT_PARTS, *IMAGE_PARTS, "vae")}
    has_camera = True

    def owns(self, config: object) -> bool:
        return isinstance(config, WorldPlayConfig)

    def read_config(self, weights: Weights, shapes: Shapes, num_heads: int | None) -> WorldPlayConfig | None:
        if not any(name.startswith("double_blocks.") for name in shapes):
            return None
        config = read_config(weights.origin, shapes, weights.config)
        if num_heads not in (None, config.num_heads):
            said = f"{config.num_heads}, as the tensors of {weights.origin} say"
            raise ValueError(f"num_heads must be {said}; got {num_heads}")
        return config

    def checkpoint_views(self, model: Any) -> AbstractContextManager[dict[str, Tensor]]:
        return checkpoint_views(model)

    def text_encoder(self, parts: Parts) -> HunyuanTextEncoder:
        model = parts.model
        return HunyuanTextEncoder(parts.folder(*TEXT_PARTS), model.device, model.dtype, parts.keep_text_encoder)

    def codec(self, parts: Parts) -> Codec:
        return HunyuanVae(parts.folder("vae"), parts.model.device, parts.model.dtype)

    def camera(
        self, path: Any, frames: int | None, chunk: int, intrinsics: Any = None, image_size: Any = None
    ) -> PosePath:
        if intrinsics is not None or image_size is not None:
            raise ValueError("HY-WorldPlay's intrinsics are in its pose file; got others too")
        if hasattr(path, "frames") and not isinstance(path, PosePath):
            raise TypeError(f"camera must be a pose string, a pose file or a PosePath; got a {type(path).__name__}")
        path = path if isinstance(path, PosePath) else PosePath(path)
        check_covers(path.frames, frames, HUNYUAN)
        return path

    def random_camera(self, seed: int, frames: int) -> str:
        return random_pose_string(seed, frames - 1)

    def scene(self, parts: Parts, image: Tensor, camera: PosePath, size: Any, codec: Callable[[], Codec]) -> PosedScene:
        model = parts.model
        height, width = (HUNYUAN.pixels * side for side in check_size("size", size, patch=1))
        latent, _ = codec().encode(to_pixels(covering(image, (height, width))[None, None]), None)
        if "image encoder" not in parts.loaded:
            parts.loaded["image encoder"] = HunyuanImageEncoder(parts.folder(*IMAGE_PARTS), model.device, model.dtype)
        return PosedScene(latent, parts.loaded["image encoder"](image), camera)

    def random_scene(self, model: Any, frames: int, size: tuple[int, int], chunk: int) -> PosedScene:
        config = model.config
        shapes = (1, config.out_dim, 1, *size), (1, config.vision_len, config.vision_dim)
        image, vision = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in shapes)
        return PosedScene(image.to(model.device), vision.to(model.device), PosePath(self.random_camera(0, frames)))
