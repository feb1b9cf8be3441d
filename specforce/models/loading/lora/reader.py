"""From what a user gives as a LoRA to its updates."""

import math
import os
import re
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ....utils.files import first_few
from ..folders import adapter_file
from ..sources import ADAPTERS, Source, Weights
from .live import LiveAdapters
from .scales import Scales, config_beside
from .stored import ENTRY, stored_updates
from .updates import Shapes, Update


class Lora(NamedTuple):
    source: Source
    strength: float = 1.0
    keeps_alpha: bool = False  # `lora_alpha` is meant for the others


Loras = Source | tuple[Source, float] | Sequence[Source | tuple[Source, float] | Lora]


def as_loras(given: Loras | None) -> list[Lora]:
    if given is None:
        return []
    items: Any = given if isinstance(given, list | tuple) and not _has_strength(given) else [given]
    loras = [Lora(*item) if _has_strength(item) else Lora(item) for item in items]
    for lora in loras:
        if not math.isfinite(lora.strength):
            raise ValueError(f"a LoRA's strength must be finite; got {lora.strength}")
    return loras


def _has_strength(item: Any) -> bool:
    return isinstance(item, Lora) or (isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], Real))


def lora_files(given: Loras | None) -> list[Path]:
    """Every file that these LoRAs may be read from."""
    paths = [Path(lora.source).expanduser() for lora in as_loras(given) if isinstance(lora.source, str | os.PathLike)]
    files = [adapter_file(path) if path.is_dir() else path for path in paths]
    return files + [config_beside(file) for file in files]


def open_lora(source: Source) -> Weights:
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_dir():
        source = adapter_file(path)
    return Weights(source, ADAPTERS)


def read_lora(lora: Lora, shapes: Shapes, alpha: float | None) -> list[Update]:
    """What a LoRA does to a model whose tensors have these shapes."""
    weights = open_lora(lora.source)
    alpha = None if lora.keeps_alpha else alpha
    if live := _live(lora.source, weights):
        updates = live.all_updates(shapes, alpha)
    else:
        updates = stored_updates(weights, list(weights.shapes), shapes, alpha)
    return [update._replace(scale=update.scale * float(lora.strength)) for update in updates]


def with_held_lora(loras: list[Lora], source: Source, weights: Weights, entry: str | None) -> list[Lora]:
    """These, after the LoRA that a checkpoint holds beside its generator, unless one of them takes its place."""
    held = sorted(name for name in map(str, weights.held_entries) if re.fullmatch(r"(generator\w*_)?lora\w*", name))
    if not held or any(open_lora(lora.source).held_entries.intersection(ADAPTERS) for lora in loras):
        return loras
    if held != list(ADAPTERS) or entry not in (None, "generator"):
        problem = f"{weights.origin} also holds {first_few(held)}, which may not belong to the chosen generator"
        cure = f"give a file with a {ADAPTERS[0]} entry as lora (--lora), with a strength of 0 to leave it out"
        raise ValueError(f"{problem}: {cure}")
    return [Lora(weights.files[0] if weights.files else source, keeps_alpha=bool(loras)), *loras]


def split_own_lora(source: Source, weights: Weights, alpha: float | None) -> tuple[dict[str, str], list[Update]]:
    """For weights that may hold adapters themselves: each model tensor's entry, and the adapters' updates."""
    live = _live(source, weights)
    tensors = live.model_tensors() if live else {name: name for name in weights.shapes if not ENTRY.fullmatch(name)}
    shapes = {name: weights.shapes[entry] for name, entry in tensors.items()}
    if live:
        return tensors, live.unmerged_updates(shapes, alpha)
    if not (own := [name for name in weights.shapes if name not in tensors]):
        return tensors, []
    if not tensors:
        raise ValueError(f"{weights.origin} is a LoRA, not a model: give it as lora (--lora)")
    updates = stored_updates(weights, own, shapes, alpha)
    is_peft = any(".lora_A." in name for name in own) and not any(name.endswith(".alpha") for name in own)
    if is_peft and not Scales(weights, alpha).is_stated:
        problem = f"{weights.origin} holds a PEFT adapter, but neither its alpha nor whether it is merged"
        raise ValueError(f"{problem}: pass the module itself, or give lora_alpha (--lora-alpha), 0 if it is merged")
    return tensors, updates


def _live(source: Source, weights: Weights) -> LiveAdapters | None:
    if not isinstance(source, nn.Module):
        return None
    live = LiveAdapters(source, weights)
    return live if live.layers or live.copies else None
