"""Reading a live PEFT module, in any state. PEFT is not imported: its layers are recognised by their attributes."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..sources import Weights, wan_name
from .updates import MERGE_FIRST, PeftConfig, Shapes, Update, full_rank, low_rank

PLAIN_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Conv3d")


class LiveAdapters:
    """A PEFT module's adapters. Their state comes from the layers, and tensors from the state dict, which gathers
    shards.
    """

    def __init__(self, module: nn.Module, weights: Weights) -> None:
        self.weights = weights
        self.layers: dict[str, Any] = {}  # by prefix, such as "blocks.0.ffn.0."
        self.copies: dict[str, Any] = {}  # the wrappers of modules_to_save
        self.configs: dict[str, Any] = {}
        for name, part in module.named_modules():
            children = dict(part.named_children())
            self.configs = getattr(part, "peft_config", {}) | self.configs
            if "base_layer" in children:
                self.layers.setdefault(wan_name(f"{name}."), part)
            elif "modules_to_save" in children:
                self.copies[wan_name(f"{name}.")] = part
            elif "lora_up" in children and getattr(part, "multiplier", 1) != 1:
                raise ValueError(f"{name} has multiplier={part.multiplier}: set it to 1, and give a strength instead")
        for prefix, layer in self.layers.items():
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            if kind not in PLAIN_LAYERS:
                raise ValueError(f"{prefix[:-1]} is a {kind}, which cannot be applied: {MERGE_FIRST}")

    def model_tensors(self) -> dict[str, str]:
        """Return, for each tensor of the model, the state dict's entry that the module computes with."""
        adapters = tuple(f"{prefix}lora_" for prefix in self.layers)
        tensors = {name: name for name in self.weights.shapes if not name.startswith((*adapters, *self.copies))}
        for prefix, wrapper in self.copies.items():
            tensors |= self._copy(prefix, _active_copy(wrapper) or "original_module")
        return tensors

    def unmerged_updates(self, shapes: Shapes, alpha: float | None) -> list[Update]:
        """Return what the module adds to `model_tensors` when it runs.

        A disabled layer first subtracts what was merged.
        """
        updates: list[Update] = []
        for prefix, layer in self.layers.items():
            scales = self._scales(prefix, alpha)
            for adapter in layer.merged_adapters:
                scales[adapter] = scales.get(adapter, 0) - layer.scaling[adapter]
            updates += self._updates(prefix, scales, shapes)
        return updates

    def all_updates(self, shapes: Shapes, alpha: float | None) -> list[Update]:
        """Return the updates that the adapters in effect make to another copy of the model, merged here or not."""
        updates: list[Update] = []
        whole: dict[str, str] = {}
        tensors = self.model_tensors()
        biases = {name: entry for name, entry in tensors.items() if name.endswith(".bias")}
        in_effect: set[str] = set()
        for prefix in self.layers:
            scales = self._scales(prefix, alpha)
            in_effect |= scales.keys()
            updates += self._updates(prefix, scales, shapes)
        for adapter in in_effect & self.configs.keys():
            config = PeftConfig(vars(self.configs[adapter]), f"the adapter {adapter}")
            if config.settings["bias"] == "all":
                whole |= biases
            elif config.settings["bias"] == "lora_only":
                whole |= {name: entry for name, entry in biases.items() if name.removesuffix("bias") in self.layers}
        for prefix, wrapper in self.copies.items():
            if copy := _active_copy(wrapper):
                whole |= self._copy(prefix, copy)
        return updates + [full_rank(self.weights, entry, name, shapes, replaces=True) for name, entry in whole.items()]

    def _scales(self, prefix: str, alpha: float | None) -> dict[str, float]:
        """Return the scales of a layer's adapters in effect. Once any is merged, the layer runs no others."""
        layer = self.layers[prefix]
        adapters = [] if layer.disable_adapters else layer.merged_adapters or layer.active_adapters
        return {
            adapter: layer.scaling[adapter] if alpha is None else alpha / layer.r[adapter]
            for adapter in adapters
            if adapter in layer.lora_A
        }

    def _updates(self, prefix: str, scales: dict[str, float], shapes: Shapes) -> Iterator[Update]:
        layer = self.layers[prefix]
        for adapter, scale in scales.items():
            if variant := getattr(layer, "lora_variant", {}).get(adapter):
                if adapter in layer.merged_adapters and not layer.disable_adapters and scale == 0:
                    continue
                kind = type(variant).__name__
                raise ValueError(f"the adapter {adapter} is a {kind}, which cannot be applied: {MERGE_FIRST}")
            if scale == 0:
                continue
            down, up, bias = (
                wan_name(f"{prefix}lora_{factor}.{adapter}.{tensor}")
                for factor, tensor in (("A", "weight"), ("B", "weight"), ("B", "bias"))
            )
            yield low_rank(self.weights, up, down, f"{prefix}weight", shapes, scale)
            if bias in self.weights.shapes:
                yield full_rank(self.weights, bias, f"{prefix}bias", shapes, scale)

    def _copy(self, prefix: str, copy: str) -> dict[str, str]:
        start = f"{prefix}{copy}."
        names = [name for name in self.weights.shapes if name.startswith(start)]
        return {wan_name(prefix + name.removeprefix(start)): name for name in names}


def _active_copy(wrapper: Any) -> str | None:
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(adapter not in wrapper.modules_to_save for adapter in active):
        return None
    return f"modules_to_save.{active[0]}"
