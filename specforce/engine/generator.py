"""The interfaces between the engine and a model: `Generator` and `PassOps`. Rows are [1, N, width]."""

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
        """Return `x + gate * update`, and its LayerNorm. A table has one entry, or one for each segment.

        If the norm `feeds` a linear layer, it may come in a form that only `linear` and `linear_gelu` read.
        """

    def attend(self, layer: int, qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> Tensor:
        """Norm and rotate q and k, write the KV cache, and attend. Weights one head wide norm each head alone.

        In the last layer, clean rows stop once their keys are written: the result has only the rows after them.
        """

    def attend_text(self, layer: int, q: Tensor, q_weight: Tensor) -> Tensor:
        """Norm q, and attend to the prompt."""

    def steer(self, layer: int, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Apply the segments' `steering` to `x + gate * update`, and return the first three arguments for `norm`."""

    def linear(self, layer: nn.Module, x: Any, *, transient: bool = False) -> Tensor:
        """Return `layer(x)`. A transient result is valid only until the next transient one."""

    def linear_gelu(self, layer: nn.Module, x: Any, *, feeds: nn.Module | None = None) -> Any:
        """Return the tanh GELU of `layer(x)`. The result is transient, and `feeds` works as in `norm`."""


@runtime_checkable
class Generator(Protocol):
    """A causal video transformer, as an `nn.Module`. It holds weights only: a video's state comes with the pass."""

    config: Any  # a `Config`

    @property
    def device(self) -> torch.device:
        """The device of the weights."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in."""

    def __call__(self, tokens: Tensor, modulation: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
        """Return the flow and the last hidden state of the rows that are not in a clean pass.

        `modulation` has an entry for each segment.
        """

    def modulation(self, timesteps: Tensor) -> Tensor:
        """Return all that depends on the timestep alone, [T, ...] for timesteps [T]. It is computed once a video."""

    def text_keys_and_values(self, prompt: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's cross-attention keys and values [B, L, H, D], for prompt [B, L, text_dim]."""

    def fingerprint(self) -> str:
        """Return a string that tells this model's weights from another's."""

    def modules(self) -> Iterator[nn.Module]:
        """Yield all submodules, as `nn.Module.modules` does."""

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield all weights, as `nn.Module.parameters` does."""


@dataclass(frozen=True)
class Traits:
    """The ways in which a model differs from Wan. A model gives them as its attribute `traits`.

    patch:       the latents along each side of a token
    rope_base:   the base of RoPE's frequencies
    rope_split:  how many of a head's values RoPE rotates by the frame, by y and by x; None is Wan's rule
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
