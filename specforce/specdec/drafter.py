"""The non-autoregressive drafter: the target's deep encoder, and a shallow decoder that fills k masks at once."""

import copy
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.checks import check_int
from ..ops.verify import MAX_DRAFT
from ..utils.files import check_format, open_tensors, write_tensors

FORMAT = "specforce-drafter"
HEAD_DIM = 64


class Source(NamedTuple):
    ids: Tensor  # [B, L]
    mask: Tensor  # bool [B, L], true at tokens
    states: Tensor  # [B, L, width], from the target's encoder


class Drafter(nn.Module):
    """A non-autoregressive drafter: a shallow decoder that predicts the next k tokens at once.

    It reads and writes through the target's own embeddings, which stay the target's and are not saved.

    k:            the tokens in a draft
    vocabulary:   the tokens that it may propose, by default all. A short list makes drafting and training quicker
    own_encoder:  train a copy of the target's encoder, as the paper does. Without one it reads the target's
                  encoder output, which is there anyway
    """

    vocabulary: Tensor

    def __init__(
        self,
        target: Any,
        k: int = 25,
        layers: int = 2,
        width: int = 512,
        vocabulary: Tensor | None = None,
        own_encoder: bool = False,
    ) -> None:
        super().__init__()
        if check_int("k", k, 1) > MAX_DRAFT or check_int("width", width, 1) % HEAD_DIM:
            raise ValueError(f"k must be at most {MAX_DRAFT}, and width a multiple of {HEAD_DIM}; got {k} and {width}")
        self.k = k
        self.sizes = {"k": k, "layers": check_int("layers", layers, 1), "width": width, "own_encoder": own_encoder}
        inputs = target.get_decoder().get_input_embeddings().weight.detach()
        outputs = target.get_output_embeddings().weight.detach()
        vocabulary = torch.arange(len(outputs)) if vocabulary is None else vocabulary.unique()
        if not len(vocabulary) or vocabulary[0] < 0 or vocabulary[-1] >= len(outputs):
            raise ValueError(f"vocabulary must be tokens of the target, in 0..{len(outputs) - 1}")
        self.register_buffer("vocabulary", vocabulary)
        self.register_buffer("reading", inputs, persistent=False)
        self.register_buffer("writing", F.normalize(outputs[vocabulary].float()), persistent=False)
        self.encoder = copy.deepcopy(target.get_encoder()).float().requires_grad_() if own_encoder else None

        self.source_in = nn.Linear(target.get_encoder().config.hidden_size, width)
        self.token_in = nn.Linear(inputs.shape[1], width)
        self.masks = nn.Parameter(torch.randn(k, width))
        options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, width // HEAD_DIM, 4 * width, **options) for _ in range(layers)
        )
        self.out = nn.Linear(width, outputs.shape[1])
        self.bias = nn.Parameter(torch.zeros(len(vocabulary)))
        self.to(inputs.device)

    def encode(self, source: Source) -> Tensor:
        """Return the source's states [B, L, width] at the drafter's width, for its decoder to attend to."""
        states = source.states
        if self.encoder is not None:
            states = self.encoder(input_ids=source.ids, attention_mask=source.mask)[0]
        return self.source_in(_unit(states)) + _waves(source.mask.cumsum(1), self.masks.shape[1])

    def forward(
        self, memory: Tensor, mask: Tensor, prefix: Tensor, lengths: Tensor, shown: Tensor | None = None
    ) -> Tensor:
        """Return the states [B, k, width] of the masks after each prefix. `shown` [B, k] reveals tokens unless -1."""
        known = torch.arange(prefix.shape[1], device=prefix.device)
        width = self.masks.shape[1]
        masks = self.masks + _waves(lengths[:, None] + torch.arange(self.k, device=prefix.device), width)
        if shown is not None:
            masks = masks + self._embed(shown.clamp_min(0)) * (shown >= 0)[..., None]
        # A prefix's tokens also learn how far back they are, which no rotation tells them here.
        back = _waves(lengths[:, None] - known, width).flip(2)
        x = torch.cat([self._embed(prefix) + _waves(known, width) + back, masks], 1)
        padding = F.pad(known >= lengths[:, None], (0, self.k))
        for layer in self.layers:  # no causal mask
            x = layer(x, memory, tgt_key_padding_mask=padding, memory_key_padding_mask=~mask)
        return x[:, -self.k :]

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits over `vocabulary` for the states that `forward` returned."""
        return F.linear(4 * self.out(_unit(states)), self.writing, self.bias)  # type: ignore[arg-type]

    def start(self, source: Source) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Encode a batch's sources, and return the function that proposes drafts for it, as `generate` describes."""
        memory = self.encode(source)

        def propose(rows: Tensor, prefix: Tensor, lengths: Tensor) -> Tensor:
            return self.vocabulary[self.logits(self(memory[rows], source.mask[rows], prefix, lengths)).argmax(2)]

        return propose

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drafter's own weights to a safetensors file, in float16."""
        tensors = {name: x.half() if x.is_floating_point() else x for name, x in self.state_dict().items()}
        write_tensors(Path(path), tensors, {"format": FORMAT, "version": 1, "sizes": json.dumps(self.sizes)})

    @classmethod
    def load(cls, path: str | os.PathLike[str], target: Any) -> "Drafter":
        """Load a saved drafter for this target, in evaluation mode."""
        file = open_tensors(Path(path))
        check_format(Path(path), file.metadata(), FORMAT, 1)
        try:
            drafter = cls(target, vocabulary=file.get_tensor("vocabulary"), **json.loads(file.metadata()["sizes"]))
            drafter.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118 (not a dict)
        except (RuntimeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is no drafter for this target: {' '.join(str(error).split())[:200]}") from None
        return drafter.eval()

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.token_in(_unit(F.embedding(tokens, self.reading)))  # type: ignore[arg-type]


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:])


def _waves(positions: Tensor, width: int) -> Tensor:
    angles = positions[..., None] * 1000.0 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    return torch.cat([angles.sin(), angles.cos()], -1)
