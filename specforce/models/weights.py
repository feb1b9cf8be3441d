"""Giving memory, or seeded random weights, to a network that was built on the meta device."""

import math
from typing import TypeVar

import torch
from torch import nn

from ..utils.memory import check_fits

Module = TypeVar("Module", bound=nn.Module)


def allocate(model: Module, device: torch.device) -> Module:
    """Allocate uninitialised weights on `device` for a model on the meta device."""
    size = sum(weight.nbytes for weight in model.parameters())
    dtype = next(model.parameters()).dtype
    check_fits(size, device, f"the model as {dtype}", "choose a narrower dtype or another device")
    return model.to_empty(device=device)


def randomised(outline: Module, seed: int, device: torch.device | str) -> Module:
    """Give a meta model seeded random weights that keep activations near unit size.

    Speed does not depend on weights.
    """
    model = allocate(outline, torch.device(device))
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in model.named_parameters():
        is_gain = name.endswith(("_norm", "norm_weight")) or (name.endswith(".weight") and weight.ndim == 1)
        centre = 1.0 if is_gain else 0.0
        spread = math.sqrt(3 / weight.shape[1]) if name.endswith(".weight") and not is_gain else 0.2
        weight.uniform_(centre - spread, centre + spread, generator=generator)
    return model
