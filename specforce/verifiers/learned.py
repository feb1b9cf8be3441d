"""The verifier that predicts each token's gap from the generator's last hidden state."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..engine import AuxiliaryNetwork, Generator
from .base import Draft, Verifier, check_threshold

FORMAT = "specforce-verifier"
ARCHITECTURES = ("conv", "mlp")


class Head(nn.Module):
    """The learned verifier's network, from hidden states [B, F, H, W, width] to float32 gaps [B, F, H, W].

    The architecture "mlp" sees one token at a time.
    """

    def __init__(self, width: int, architecture: str = "conv") -> None:
        super().__init__()
        if architecture not in ARCHITECTURES:
            raise ValueError(f"architecture must be {' or '.join(ARCHITECTURES)}; got {architecture!r}")
        side = 3 if architecture == "conv" else 1
        self.norm = nn.LayerNorm(width)
        self.pools = architecture == "conv"
        self.first = nn.Conv3d(width, 96, side, padding=side // 2)
        self.second = nn.Conv3d(96, 48, side, padding=side // 2)
        self.out = nn.Conv3d(48, 1, 1)

    def channels_last(self) -> "Head":
        """Lay the weights out as the hidden state is, so that no call has to transpose either."""
        return self.to(memory_format=torch.channels_last_3d)

    def forward(self, hidden: Tensor) -> Tensor:
        x = self.norm(hidden).permute(0, 4, 1, 2, 3)
        gaps = self.out(F.gelu(self.second(F.gelu(self.first(x))))).float()
        if not self.pools:
            return gaps[:, 0]
        frames, rows, columns = gaps.shape[2:]
        pooled = F.avg_pool3d(gaps, [min(2, n) for n in gaps.shape[2:]], ceil_mode=True)  # an edge block is smaller
        return F.interpolate(pooled, scale_factor=2)[:, 0, :frames, :rows, :columns]


def _outline(entries: dict[str, str]) -> Head:
    return Head(int(entries["width"]), entries["architecture"])


class Learned(Verifier):
    """A verifier that commits a draft whose predicted distance from the last step's draft is at most `epsilon`.

    path:           a head from `specforce train-verifier`. It runs on the model's device and in its dtype
    ratio:          the later steps' threshold over the first step's. The paper has one threshold for all
    other_weights:  use the head although it was made for other weights of this width, such as before a LoRA
    """

    reads_hidden = True
    reads_frame = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        epsilon: float = 0.24,
        ratio: float = 1,
        *,
        smooth: bool = True,
        full_first_chunk: bool = True,
        other_weights: bool = False,
    ) -> None:
        check_threshold("epsilon", epsilon)
        check_threshold("ratio", ratio)
        self.ratio = ratio
        self.epsilon = epsilon
        self.smooth = smooth
        self.full_first_chunk = full_first_chunk
        self.head = AuxiliaryNetwork(path, FORMAT, _outline, other_weights)
        self.head.network.channels_last()

    def __repr__(self) -> str:
        return f"Learned({self.head.path.name!r}, epsilon={self.epsilon}, ratio={self.ratio}, smooth={self.smooth})"

    def check_model(self, model: Generator) -> None:
        """Raise if the head was trained on another model."""
        self.head.check(model)

    def score(self, draft: Draft) -> Tensor:
        """Predict each token's distance from its final draft, from its hidden state: float32 [B, F, H/2, W/2]."""
        assert draft.hidden is not None
        return self.head.like(draft.hidden)(draft.hidden)

    def threshold(self, step: int) -> float:
        """Return `epsilon` after the first step, and `epsilon * ratio` after later ones."""
        return float(self.epsilon * (self.ratio if step > 1 else 1))
