"""The base class of the networks, and the self-attention that their blocks share."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..engine import PassOps


class Residual(NamedTuple):
    """The residual stream `x + gate * update`. The sum waits for the next norm, which forms it in the same launch."""

    x: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None


def attend(block: Any, stream: Residual, scale: Tensor, shift: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
    """Return a block's residual stream and self-attention output. In the last layer, both lack the clean rows."""
    x, y = run.norm(*stream, scale, shift, feeds=block.qkv)
    attended = run.attend(block.layer, run.linear(block.qkv, y, transient=True), block.q_norm, block.k_norm)
    return x[:, x.shape[1] - attended.shape[1] :], attended


class Network(nn.Module):
    """Blocks between a patch embedding and a head, each with six vectors of the modulation. It holds weights only."""

    patch_in: nn.Linear
    patch_out: nn.Linear
    blocks: Any
    stream_dtype: torch.dtype | None = None  # of the residual stream, if that is not the weights'

    @property
    def device(self) -> torch.device:
        return self._own_weight().device

    @property
    def dtype(self) -> torch.dtype:
        return self._own_weight().dtype

    def _own_weight(self) -> Tensor:
        """Return a weight that no quantiser or wrapper of linear layers replaces."""
        return self.blocks[0].q_norm

    def forward(self, tokens: Tensor, modulation: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
        """Return the flow and the last hidden state of the rows that are not clean."""
        vectors = modulation.unbind(1)
        stream = Residual(self.embed(tokens).x.to(self.stream_dtype or self.dtype))
        for i, block in enumerate(self.blocks):
            stream = block(stream, vectors[6 * i : 6 * i + 6], run)
        return self.head(stream, vectors[-2:], run)

    def embed(self, tokens: Tensor) -> Residual:
        return Residual(self.patch_in(tokens.to(self.dtype)))

    def head(self, stream: Residual, modulation: Sequence[Tensor], run: PassOps) -> tuple[Tensor, Tensor]:
        shift, scale = modulation
        hidden, y = run.norm(*stream, scale, shift)
        return run.linear(self.patch_out, y), hidden.to(self.dtype)

    def fingerprint(self) -> str:
        """Hash some signs of the last FFN's output weight. The result is the same in any dtype and on any device."""
        weight: Tensor = max(self.blocks[-1].ffn_out.parameters(), key=Tensor.numel)  # a module may wrap the layer
        if type(weight) is not nn.Parameter:
            weight = weight.dequantize()
        signs = weight.flatten()[: 1 << 22].float().signbit()
        return hashlib.blake2b(signs.cpu().numpy().tobytes(), digest_size=8).hexdigest()
