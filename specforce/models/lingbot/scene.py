"""An image and a camera path as a rollout's conditioning."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.checks import check_shape, check_type
from .camera import REFERENCE, Camera
from .network import RayConditioning

MASK_CHANNELS = 4
ENCODER_REACH = 64  # latent frames. The convolutions of Wan's encoder see fewer than 32


def latent_size(height: int, width: int) -> tuple[int, int]:
    """The original's size for an image of this shape: about 480x832 pixels, rounded down as its floats are."""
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
    """What LingBot-World sees beside the prompt. A Pipeline makes one from `image=` and `camera=`.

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
        image = self._image(first, end)
        return image, self.camera.rays(first, end, self.size, image.device).expand(self.batch, -1, -1, -1, -1)

    def _image(self, first: int, end: int) -> Tensor:
        return self.image(first, end) if isinstance(self.image, EncodedImage) else self.image[:, :, first:end]
