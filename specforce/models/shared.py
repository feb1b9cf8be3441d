"""What our networks have in common."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..engine import PassOps
from ..ops.checks import MAX_WIDTH, check_int
from ..ops.linear import Fp8Linear, tensor_core_problem
from ..utils.memory import check_fits

MAX_LAYERS = 1024
Module = TypeVar("Module", bound=nn.Module)


class Residual(NamedTuple):
    """The residual stream `x + gate * update`. The sum waits for the next norm, which forms it in the same launch."""

    x: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None


def attend(block: Any, stream: Residual, scale: Tensor, shift: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
    """A block's residual stream and its self-attention. In the last layer, both lack the clean rows."""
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
        """One that no quantiser or wrapper of linear layers replaces."""
        return self.blocks[0].q_norm

    def forward(self, tokens: Tensor, modulation: Tensor, run: PassOps) -> tuple[Tensor, Tensor]:
        """The flow and the last hidden state of the rows that are not clean."""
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
        """The same in any dtype and on any device: it hashes only some signs of the last linear layer's weight."""
        weight: Tensor = max(self.blocks[-1].ffn_out.parameters(), key=Tensor.numel)  # a module may wrap the layer
        if type(weight) is not nn.Parameter:
            weight = weight.dequantize()
        signs = weight.flatten()[: 1 << 22].float().signbit()
        return hashlib.blake2b(signs.cpu().numpy().tobytes(), digest_size=8).hexdigest()


def allocate(model: Module, device: torch.device) -> Module:
    """Give an outline its memory, unfilled."""
    size = sum(weight.nbytes for weight in model.parameters())
    dtype = next(model.parameters()).dtype
    check_fits(size, device, f"the model as {dtype}", "choose a narrower dtype or another device")
    return model.to_empty(device=device)


def randomised(outline: Module, seed: int, device: torch.device | str) -> Module:
    """With seeded random weights that keep activations near unit size. Speed does not depend on weights."""
    model = allocate(outline, torch.device(device))
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in model.named_parameters():
        is_gain = name.endswith(("_norm", "norm_weight")) or (name.endswith(".weight") and weight.ndim == 1)
        centre = 1.0 if is_gain else 0.0
        spread = math.sqrt(3 / weight.shape[1]) if name.endswith(".weight") and not is_gain else 0.2
        weight.uniform_(centre - spread, centre + spread, generator=generator)
    return model


def check_sizes(config: Any, widest: int) -> None:
    """Every number of a config, which is a dataclass, must be positive."""
    for field in fields(config):
        value = getattr(config, field.name)
        if field.type is int:
            check_int(field.name, value, 1)
        elif field.type is float and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise ValueError(f"{field.name} must be a positive number; got {value!r}")
    for name, most in (("dim", widest), ("num_layers", MAX_LAYERS)):
        if getattr(config, name) > most:
            raise ValueError(f"{name} must be at most {most}; got {getattr(config, name)}")


PRECISIONS = ("native", "fp8")
# Those that run on every row of every pass. The prompt's keys are computed once, and stay as they are.
FP8_LAYERS = ("qkv", "out", "text_q", "text_out", "ffn_in", "ffn_out")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(PRECISIONS)}; got {precision!r}")


def precision_of(model: nn.Module) -> str:
    return "fp8" if any(isinstance(module, Fp8Linear) for module in model.modules()) else "native"


def with_precision(model: Any, precision: str) -> Any:
    """Convert a native model in place, one layer at a time."""
    check_precision(precision)
    if precision == "native":
        return model
    if model.config.ffn_dim > MAX_WIDTH:
        raise ValueError(f"precision='fp8' takes an FFN at most {MAX_WIDTH} wide; got {model.config.ffn_dim}")
    for block in model.blocks:
        for name in FP8_LAYERS:
            if hasattr(block, name):
                setattr(block, name, Fp8Linear(getattr(block, name)))
    if model.device.type == "cuda" and (problem := tensor_core_problem(model.blocks[0].ffn_in.weight, model.dtype)):
        warnings.warn(f"precision='fp8' is emulated, and slow, without FP8 tensor cores: {problem}", stacklevel=3)
    return model
