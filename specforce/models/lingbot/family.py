"""LingBot-World: its scenes, which are an image and a camera path, its preset, and its further tensors."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Schedule, Window
from ...ops.checks import check_shape, check_type
from ...utils.codec_output import to_pixels
from ...verifiers import TrainingFree
from ..family import SCENES, Codec, Parts, Shapes, Terms
from ..loading.sources import Weights
from ..poses import check_covers
from ..units import WAN
from ..wan import benchmark as wan
from ..wan.checkpoint import add_linear, checkpoint_views
from ..wan.family import UNNAMED, WanFamily
from ..wan.network import WanConfig
from .camera import REFERENCE, Camera, poses_from_actions, random_actions
from .network import RAY_CHANNELS, LingBot, RayConditioning

MASK_CHANNELS = 4
ENCODER_REACH = 64  # latent frames. The convolutions of Wan's encoder see fewer than 32
CAMERA = "patch_embedding_wancamctrl"
# The original cuts its timesteps to integers and looks each sigma up again, in two ways that differ.
STEPS = Schedule(
    (999, 937, 833, 624), (0.99979985, 0.93788952, 0.83361036, 0.62468737), (1, 0.93757778, 0.83305538, 0.62468737)
)
LINGBOT = replace(
    UNNAMED,
    repo="robbyant/lingbot-world-v2-1.3b-causal-fast",
    config=WanConfig(in_dim=36, camera=True),
    window=Window(4, 6, 18),
    schedule=STEPS,
    prompts=SCENES,
    size=(58, 104),
    frames=64,
    verifier=TrainingFree(0.375, 0.300),
)


def latent_size(height: int, width: int) -> tuple[int, int]:
    """Return the original's latent size for an image: about 480x832 pixels, with the same float rounding."""
    area = math.prod(REFERENCE)
    aspect = height / width
    return max(int(math.sqrt(area * aspect) // 16), 1) * 2, max(int(math.sqrt(area / aspect) // 16), 1) * 2


class EncodedImage:
    """The mask and the latents of a clip that is one image and then mid-grey. All are encoded before the video starts.

    The encoder's memory is finite, so the latents settle. From then on the last is repeated.
    """

    def __init__(self, pixels: Tensor, size: tuple[int, int], codec: Any, frames: int | None = None) -> None:
        self.pixels = F.interpolate(pixels[:, :, 0], (8 * size[0], 8 * size[1]), mode="bicubic")[:, :, None]
        grey = torch.zeros_like(self.pixels).expand(-1, -1, 4, -1, -1)
        latents, state = codec.encode(self.pixels, None)
        self.latents = [latents]
        while len(self.latents) < (frames or ENCODER_REACH) and not self._has_settled():
            latents, state = codec.encode(grey, state)
            self.latents.append(latents)

    def _has_settled(self) -> bool:
        return len(self.latents) > 3 and all(torch.equal(self.latents[-1], x) for x in self.latents[-3:-1])

    def described(self) -> dict[str, Any]:
        return {"pixels": self.pixels}

    def __call__(self, first: int, end: int) -> Tensor:
        latents = torch.cat([self.latents[min(frame, len(self.latents) - 1)] for frame in range(first, end)], 2)
        mask = latents.new_zeros((len(latents), MASK_CHANNELS, *latents.shape[2:]))
        mask[:, :, 0] = first == 0
        return torch.cat([mask, latents], 1)


class Scene(RayConditioning):
    """LingBot-World's conditioning: an image and a camera path. A Pipeline makes one from `image=` and `camera=`.

    image:  the mask's 4 channels and the image's latents, [B, 20, F, H, W]. Rays are built on its device
    """

    def __init__(self, image: Tensor | EncodedImage, camera: Camera) -> None:
        check_type("camera", camera, Camera, "a specforce.world.Camera")
        camera.check_size_is_known()
        self.image = image
        self.camera = camera
        self.frames = camera.frames
        if not isinstance(image, EncodedImage):
            check_shape({}, "B C F H W", image=image)
            self.frames = min(image.shape[2], camera.frames or image.shape[2])
        self.batch, _, _, height, width = self._image(0, 1).shape
        self.size = height, width

    def inputs(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Return the image channels and the camera's rays for latent frames `first` to `end`."""
        image = self._image(first, end)
        return image, self.camera.rays(first, end, self.size, image.device).expand(self.batch, -1, -1, -1, -1)

    def _image(self, first: int, end: int) -> Tensor:
        return self.image(first, end) if isinstance(self.image, EncodedImage) else self.image[:, :, first:end]


def terms(config: WanConfig) -> Terms:
    camera_branch = 4 * RAY_CHANNELS * config.dim + (2 + 4 * config.num_layers) * config.dim**2
    return wan.terms(config)._replace(once=camera_branch)


class LingBotFamily(WanFamily):
    network = LingBot
    default = LINGBOT
    presets = {"lingbot-world": LINGBOT}
    benchmark = wan.BENCHMARK._replace(
        shapes={"lingbot": LINGBOT.config, "small-world": replace(wan.SMALL, in_dim=36, camera=True)}, terms=terms
    )
    has_camera = True
    size_follows_image = True

    def read_config(self, weights: Weights, shapes: Shapes, num_heads: int | None) -> WanConfig | None:
        return super().read_config(weights, shapes, num_heads) if f"{CAMERA}.weight" in shapes else None

    def checkpoint_views(self, model: Any) -> AbstractContextManager[dict[str, Tensor]]:
        views = checkpoint_views(model)
        linear = partial(add_linear, views)
        camera = model.camera
        linear(camera.patch_in, CAMERA)
        views[f"{CAMERA}.weight"] = camera.patch_in.weight.view(model.config.dim, 2, 2, -1).permute(0, 3, 1, 2)
        linear(camera.mix_in, "c2ws_hidden_states_layer1")
        linear(camera.mix_out, "c2ws_hidden_states_layer2")
        for i, part in enumerate(camera.blocks):
            linear(part.mix_in, f"blocks.{i}.cam_injector_layer1")
            linear(part.mix_out, f"blocks.{i}.cam_injector_layer2")
            linear(part.scale_shift, f"blocks.{i}.cam_scale_layer", f"blocks.{i}.cam_shift_layer")
        return nullcontext(views)

    def stored_shape(self, name: str, view: Tensor) -> list[int]:
        return [len(view), view[0].numel()] if name == f"{CAMERA}.weight" else list(view.shape)

    def camera(
        self, path: Any, frames: int | None, chunk: int, intrinsics: Any = None, image_size: Any = None
    ) -> Camera:
        """Return a `Camera`. A string is read as actions, and a `Path` as a file of poses."""
        if isinstance(path, str | os.PathLike):
            poses = poses_from_actions(path) if isinstance(path, str) else path
            video_frames = frames and WAN.video_frames(frames)
            path = Camera(poses, intrinsics, video_frames=video_frames, chunk=chunk, image_size=image_size)
        if not isinstance(path, Camera):
            raise TypeError(f"camera must be actions, a file of poses or a Camera; got {type(path).__name__}")
        check_covers(path.frames, frames, WAN)
        return path

    def random_camera(self, seed: int, frames: int) -> str:
        return random_actions(seed, WAN.video_frames(frames) - 1)

    def scene(self, parts: Parts, image: Tensor, camera: Camera, size: Any, codec: Callable[[], Codec]) -> Scene:
        """Return the `Scene` for an image and a camera. Without a `size`, it follows the image's aspect ratio."""
        height, width, _ = image.shape
        camera = camera.for_picture(height, width)
        pixels = to_pixels(image[None, None]).to(parts.model.device)
        return Scene(EncodedImage(pixels, size or latent_size(height, width), codec(), camera.frames), camera)

    def random_scene(self, model: Any, frames: int, size: tuple[int, int], chunk: int) -> Scene:
        shape = 1, model.config.in_dim - model.config.out_dim, frames, *size
        image = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device)
        return Scene(image, self.camera(self.random_camera(0, frames), frames, chunk))
