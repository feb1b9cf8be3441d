"""TAEHV (`taew2_1`), Ollin Boer Bohan's small substitute for the decoder of Wan 2.1's VAE."""

import math
import os
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.checks import FLOATS
from ...utils.description import sample_digest
from ...utils.files import check_tensors
from ...utils.memory import usable_device
from ..loading.sources import Weights
from .vae_weights import CONFIG, check_latents

State = tuple[Tensor, ...]
LATENT_CHANNELS = 16
LEAD_IN = 3  # frames that the network makes before a video's first
FRAMES_AT_ONCE = 4  # latent frames of all videos together; it bounds the activations' memory
OTHER_VAES = re.compile(r"tae(w2[_.-]?2|hv|hy|cvx|os|ltx|sd|f1)")
OUR_VAE = re.compile(r"taew2[_.-]?1")


class TinyDecoder:
    """A codec that only decodes, with 1/25 of the VAE's arithmetic and a softer picture. Make one with `load`."""

    channels = LATENT_CHANNELS
    path: Path | None = None  # the file that it was loaded from

    def __init__(self, network: "TinyNetwork", device: torch.device, dtype: torch.dtype, light: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.light = light
        self.fingerprint = sample_digest(network.state_dict())  # identifies the weights in a saved stream
        self._network = network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._mean = torch.tensor(CONFIG["latents_mean"], dtype=torch.float32, device=device).view(-1, 1, 1, 1)
        self._std = torch.tensor(CONFIG["latents_std"], dtype=torch.float32, device=device).view(-1, 1, 1, 1)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        light: bool | None = None,
    ) -> "TinyDecoder":
        """Load `taew2_1` or `lighttaew2_1` from a .safetensors or .pth file.

        light:  whether it is `lighttaew2_1`, which takes latents on the VAE's own scale. The tensors do not tell, so
                by default its name or its folder's does. True or False settles it
        """
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
        device = usable_device(device)
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"a tiny decoder must be a .safetensors or .pth file; {path} is not a file")
        decoder = cls(_read_network(path), device, dtype, _is_light(path) if light is None else light)
        decoder.path = path
        return decoder

    @torch.no_grad()
    def decode(self, latents: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Decode latents [B, 16, F, H, W]. Return pixels [B, 3, 4F, 8H, 8W] in [-1, 1], and the next state.

        `state` is what the previous call returned, and is left unchanged. At a video's start it is None, and there are
        3 frames fewer.
        """
        check_latents(latents, LATENT_CHANNELS)
        if state is not None and (len(state[0]), *state[0].shape[2:]) != (len(latents), *latents.shape[3:]):
            earlier = f"batch {len(state[0])} and size {list(state[0].shape[2:])}"
            raise ValueError(f"the state is that of a video of {earlier}; got latents {list(latents.shape)}")
        batch = len(latents)
        skipped = LEAD_IN if state is None else 0
        latents = latents.to(self.device, torch.float32)
        if self.light:
            latents = latents * self._std + self._mean
        latents = (3 * torch.tanh(latents / 3)).to(self.dtype)

        pieces = []
        for piece in latents.split(max(1, FRAMES_AT_ONCE // batch), 2):
            frames = piece.permute(2, 0, 1, 3, 4).flatten(0, 1).contiguous(memory_format=torch.channels_last)
            rgb, state = self._network(frames, batch, state)
            pieces.append(rgb)
        assert state is not None
        video = torch.cat(pieces).unflatten(0, (-1, batch))[skipped:]
        return video.clamp_(0, 1).mul_(2).sub_(1).permute(1, 2, 0, 3, 4), state


def random_weights() -> dict[str, Tensor]:
    """Return seeded weights under the published names, scaled so that every layer's output has a deviation near 1."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, outline in sorted(_outline().state_dict().items()):
        uniform = 2 * torch.rand(outline.shape, generator=generator, dtype=torch.float32, device="cpu") - 1
        weights[name] = uniform * (0.1 if name.endswith("bias") else 1.8 / math.sqrt(outline[0].numel()))
    weights["decoder.22.weight"] *= 0.375
    weights["decoder.22.bias"] += 0.5
    return weights


def random_decoder(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> TinyDecoder:
    """Return the full network with random weights, for benchmarks."""
    network = _outline()
    network.load_state_dict(random_weights(), assign=True)
    return TinyDecoder(network, torch.device(device), dtype)


def _outline() -> "TinyNetwork":
    with torch.device("meta"):
        return TinyNetwork().requires_grad_(False)


def _read_network(path: Path) -> "TinyNetwork":
    weights = Weights(path, ("state_dict",))
    network = _outline()
    wanted = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    found = {name: shape for name, shape in weights.shapes.items() if not name.startswith("encoder.")}
    first_enlargement = "decoder.7.conv.weight"
    if (shape := found.get(first_enlargement)) and shape[0] > wanted[first_enlargement][0]:
        found[first_enlargement] = [wanted[first_enlargement][0], *shape[1:]]  # the original keeps its last rows
    try:
        check_tensors(path.name, found, wanted)
    except ValueError as error:
        raise ValueError(f"{path} is not taew2_1, the tiny decoder for Wan 2.1's latents: {error}") from None
    # Clone the tensors, since `read` returns views of the mapped file.
    tensors = {name: weights.read(name)[-shape[0] :].clone() for name, shape in wanted.items()}
    network.load_state_dict(tensors, assign=True)
    return network


def _is_light(path: Path) -> bool:
    """Return whether a file is `lighttaew2_1`.

    The first name that tells decides: the file's, those along its chain of links, and then their folders'.
    """
    chain = [path.absolute()]
    while chain[-1].is_symlink():
        chain.append(chain[-1].parent / chain[-1].readlink())
    for name in (each.name.lower() for each in (*chain, *(link.parent for link in chain))):
        if OUR_VAE.search(name):
            return "lighttae" in name
        if OTHER_VAES.search(name):
            raise ValueError(f"{path} is, by the name {name}, a tiny decoder for another VAE than Wan 2.1's")
    cure = "put one of those in the name of the file or of its folder, or pass light= to TinyDecoder.load"
    raise ValueError(f"the tensors of {path} do not tell taew2_1 from lighttaew2_1: {cure}")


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
        """Run the block. `before` is each video's frame before the first of `x`."""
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
    """TAEHV's decoder network. `Identity` layers keep each layer's index equal to that of its published keys.

    Activations are [frames * videos, C, H, W], with all videos' first frames first.
    """

    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.ModuleList([nn.Identity(), _conv(LATENT_CHANNELS, 256), nn.ReLU(inplace=True)])
        for channels, frames, narrower in ((256, 1, 128), (128, 2, 64), (64, 2, 64)):
            self.decoder.extend(MemoryBlock(channels) for _ in range(3))
            self.decoder.extend([nn.Identity(), Enlarge(channels, frames), _conv(channels, narrower, bias=False)])
        self.decoder.extend([nn.ReLU(inplace=True), _conv(64, 3)])

    def forward(self, x: Tensor, batch: int, past: tuple[Tensor, ...] | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return RGB near [0, 1], and each memory block's last input, which is the `past` of the next call."""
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
