"""What the engine asks of a model, and what a model may ask of a pass. Rows are [1, N, width]."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ..ops.checks import check_int
from ..ops.kv_cache import BASE


class Config(Protocol):
    """The sizes that the engine allocates and checks by."""

    dim: int
    num_layers: int
    num_heads: int
    head_dim: int
    in_dim: int  # the channels of a latent, with a world model's image
    out_dim: int
    text_dim: int
    text_len: int
    eps: float


class PassOps(Protocol):
    """The work of a block that depends on which rows belong to which video, timestep and window."""

    def norm(
        self, x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor, *, feeds: Any = None
    ) -> tuple[Tensor, Any]:
        """`x + gate * update`, and its LayerNorm. A table has one entry, or one for each segment.

        If the norm `feeds` a linear layer, it may come in a form that only `linear` and `linear_gelu` read.
        """

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        """Norm and rotate q and k, write the KV cache, and attend. Weights one head wide norm each head alone.

        In the last layer, clean rows stop once their keys are written: the result has only the rows after them.
        """

    def attend_text(self, layer: int, q: Tensor, q_weight: Tensor) -> Tensor:
        """Norm q, and attend to the prompt."""

    def steer(self, layer: int, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The first arguments of `norm`, after the segments' `steering` has scaled and shifted their sum."""

    def linear(self, layer: nn.Module, x: Any, *, transient: bool = False) -> Tensor:
        """`layer(x)`. A transient result is valid until the next transient one."""

    def linear_gelu(self, layer: nn.Module, x: Any, *, feeds: nn.Module | None = None) -> Any:
        """The same with the tanh form of GELU after it. The result is transient, and like `norm`'s."""


@runtime_checkable
class Generator(Protocol):
    """A causal video transformer, as an `nn.Module`. It holds weights only: a video's state comes with the pass."""

    config: Any  # a `Config`

    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...

    def __call__(self, tokens: Tensor, modulation: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
        """The flow and the last hidden state of the rows that are not clean. `modulation` has an entry a segment."""

    def modulation(self, timesteps: Tensor) -> Tensor:
        """All that depends on the timestep alone, [T, ...] for timesteps [T]. The engine computes it once a video."""

    def text_keys_and_values(self, prompt: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's [B, L, H, D] for prompt [B, L, text_dim]."""

    def fingerprint(self) -> str:
        """Tells one model's weights from another's."""

    def modules(self) -> Iterator[nn.Module]: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...


@dataclass(frozen=True)
class Traits:
    """How a model differs from the usual, as its attribute `traits`.

    patch:       a token is so many latents along each side
    rope_split:  how many of a head's values turn with the frame, the row and the column; None is Wan's rule
    euler:       a step follows the flow to the next noise level, and draws no fresh noise
    history:     a subclass of `History`, in place of the rolling window
    """

    patch: int = 2
    rope_base: float = BASE
    rope_split: tuple[int, int, int] | None = None
    euler: bool = False
    history: Any = None

    def __post_init__(self) -> None:
        check_int("patch", self.patch, 1)
        if self.rope_split is not None:
            object.__setattr__(self, "rope_split", tuple(self.rope_split))


def traits_of(model: object) -> Traits:
    return getattr(model, "traits", Traits())
