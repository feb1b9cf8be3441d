"""Loading a generator."""

import math
from typing import Any

import torch

from ...ops.checks import FLOATS
from ...utils.files import check_tensors
from ...utils.memory import usable_device
from ..families import FAMILIES, family_of, outline
from ..family import Shapes
from ..precision import check_precision, with_precision
from ..weights import allocate
from .lora.reader import Loras, as_loras, read_lora, split_own_lora, with_held_lora
from .lora.updates import merge
from .sources import GENERATORS, Source, Weights


def load_model(
    path: Source,
    lora: Loras | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    entry: str | None = None,
    num_heads: int | None = None,
    lora_alpha: float | None = None,
    precision: str = "native",
) -> Any:
    """Load a generator of any family. A tensor that is missing, left over or misshapen is refused by name.

    path:        a published folder, a .safetensors or .pt file, a state dict, or a module that has one
    lora:        an adapter in any of those forms, a pair (adapter, strength), or a list of either. They are merged,
                 like those that the weights hold themselves. One with a `generator_lora` entry replaces a file's own
    entry:       which of a file's generators, if it has several, such as "generator_ema"
    num_heads:   needed only without a config, if heads are not 128 wide
    lora_alpha:  sets the scale of every adapter to lora_alpha / rank, in place of its own
    precision:   "fp8" quantises the blocks' linear layers, once any LoRA is merged. It changes the result
    """
    check_precision(precision)
    if dtype not in FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
    if lora_alpha is not None and not math.isfinite(lora_alpha):
        raise ValueError(f"lora_alpha must be finite; got {lora_alpha}")
    device = usable_device(device)
    loras = as_loras(lora)
    weights = Weights(path, GENERATORS, entry)
    loras = with_held_lora(loras, path, weights, entry)
    entries, updates = split_own_lora(path, weights, lora_alpha)
    found = {name: weights.shapes[stored] for name, stored in entries.items()}
    model = outline(read_config(weights, found, num_heads), dtype)
    family = family_of(model)
    with family.checkpoint_views(model) as views:
        shapes = {name: family.stored_shape(name, view) for name, view in views.items()}
    check_tensors(weights.origin, found, shapes)
    for adapter in loras:
        updates += read_lora(adapter, shapes, lora_alpha)

    allocate(model, device)
    with torch.autocast(device.type, enabled=False), family.checkpoint_views(model) as views:
        for name, view in views.items():
            tensor = weights.read(entries[name])
            if own := [update for update in updates if update.layer == name]:
                tensor = merge(tensor, own, device)
            view.copy_(tensor.reshape(view.shape))
    return with_precision(model, precision)


def checkpoint_config(path: Source, entry: str | None = None, num_heads: int | None = None) -> Any:
    """Return the config that `load_model` would find, reading only the headers."""
    weights = Weights(path, GENERATORS, entry)
    return read_config(weights, weights.shapes, num_heads)


def read_config(weights: Weights, shapes: Shapes, num_heads: int | None = None) -> Any:
    """Return the config for these tensors.

    Wan's family is asked last, and its error says what an unknown model lacks.
    """
    configs = (family.read_config(weights, shapes, num_heads) for family in reversed(FAMILIES))
    return next(config for config in configs if config is not None)
