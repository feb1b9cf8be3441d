"""The layers of TAEHV's decoder. Activations are [frames * videos, C, H, W], with all videos' first frames first."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT_CHANNELS = 16


class MemoryBlock(nn.Module):
    """A residual block that also sees its input of the frame before."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(
            _conv(2 * channels, channels),
            nn.ReLU(inplace=True),
            _conv(channels, channels),
            nn.ReLU(inplace=True),
            _conv(channels, channels),
        )

    def forward(self, x: Tensor, before: Tensor) -> Tensor:
        """`before` is each video's frame before the first of `x`."""
        past = torch.cat([before, x])[: len(x)]
        return self.conv(torch.cat([x, past], 1)).add_(x).relu_()


class Enlarge(nn.Module):
    """Turns each frame into `frames` frames of twice the height and width.

    The original enlarges before its 1x1 convolution. The two commute, and this order takes a quarter of the work.
    """

    def __init__(self, channels: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        self.conv = nn.Conv2d(channels, frames * channels, 1, bias=False)

    def forward(self, x: Tensor, batch: int) -> Tensor:
        _, channels, height, width = x.shape
        grown = self.conv(x).permute(0, 2, 3, 1).reshape(-1, batch, height, width, self.frames, channels)
        in_order = grown.movedim(4, 1).reshape(-1, height, width, channels)
        return F.interpolate(in_order.permute(0, 3, 1, 2), scale_factor=2, mode="nearest")


class TinyNetwork(nn.Module):
    """A layer's index is that of its keys in the published files, which the `Identity` layers keep in place."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.ModuleList([nn.Identity(), _conv(LATENT_CHANNELS, 256), nn.ReLU(inplace=True)])
        for channels, frames, narrower in ((256, 1, 128), (128, 2, 64), (64, 2, 64)):
            self.decoder.extend(MemoryBlock(channels) for _ in range(3))
            self.decoder.extend([nn.Identity(), Enlarge(channels, frames), _conv(channels, narrower, bias=False)])
        self.decoder.extend([nn.ReLU(inplace=True), _conv(64, 3)])

    def forward(self, x: Tensor, batch: int, past: tuple[Tensor, ...] | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """RGB near [0, 1], and each memory block's last input, which is the `past` of the next call."""
        last_inputs: list[Tensor] = []
        for layer in self.decoder:
            if isinstance(layer, MemoryBlock):
                before = torch.zeros_like(x[:batch]) if past is None else past[len(last_inputs)]
                last_inputs.append(x[-batch:].clone())  # a view would keep the whole chunk alive
                x = layer(x, before)
            elif isinstance(layer, Enlarge):
                x = layer(x, batch)
            else:
                x = layer(x)
        return x, tuple(last_inputs)


def _conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)
