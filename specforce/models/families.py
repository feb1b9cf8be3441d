"""The families that the package knows, and their presets by name."""

from typing import Any

import torch

from .family import Family, Preset
from .hy_worldplay.family import WorldPlayFamily
from .lingbot.family import LingBotFamily
from .wan.family import WanFamily
from .weights import randomised

FAMILIES: list[Family] = []
PRESETS: dict[str, Preset] = {}


def add_family(family: Family) -> None:
    """Register a model family, so that `load_model`, `Pipeline` and the commands know its checkpoints and presets."""
    FAMILIES.append(family)
    PRESETS.update(family.presets)


add_family(WanFamily())
add_family(LingBotFamily())
add_family(WorldPlayFamily())


def family_of(model: Any) -> Family:
    """Return the family of a generator or of its config."""
    config = getattr(model, "config", model)
    for family in FAMILIES:
        if family.owns(config):
            return family
    raise TypeError(f"no family has a {type(model).__name__}: register its own with specforce.models.add_family")


def family_of_preset(name: str) -> Family | None:
    return next((family for family in FAMILIES if name in family.presets), None)


def shapes() -> dict[str, Any]:
    """Return the configs that `specforce bench` knows, by name."""
    return {name: config for family in FAMILIES for name, config in family.benchmark.shapes.items()}


def outline(config: Any, dtype: torch.dtype) -> Any:
    """Build a generator on the meta device: it has shapes and no memory."""
    with torch.device("meta"):
        return family_of(config).network(config).to(dtype).requires_grad_(False).eval()


def random_model(
    config: Any, seed: int = 0, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    return randomised(outline(config, dtype), seed, device)
