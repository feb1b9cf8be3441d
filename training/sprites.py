"""Counting the demo's sprites: specforce eval --quality training.sprites:intact"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from specforce.pipeline.demo import sprite_pixels


def intact(frames: Tensor, prompt: str) -> Tensor:
    """Return 1 for each frame whose prompt colour makes exactly one patch of over 4 pixels, and that has 80 to 200."""
    sizes = (np.bincount(ndimage.label(mask)[0].ravel())[1:] for mask in sprite_pixels(frames, prompt).numpy())
    return torch.tensor([float((areas > 4).sum() == 1 and 80 <= areas.max() <= 200) for areas in sizes])
