"""The updates that an adapter makes to a model's tensors, and the PEFT settings that affect them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sources import Weights

Shapes = dict[str, list[int]]
MERGE_FIRST = "merge it with PEFT's merge_and_unload(), and load the result as the model"
APPLIED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "modules_to_save"}
SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_bias"}
BOOKKEEPING = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"}
OF_TRAINING = {"corda_config", "eva_config", "loftq_config", "lora_dropout", "lora_ga_config", "runtime_config"}
OF_REFUSED_SETTINGS = {"ensure_weight_tying", "fan_in_fan_out", "megatron_core", "qalora_group_size"}  # harmless alone
CHOICES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # PiSSA and its like alter the base weights
    "bias": ("none", "all", "lora_only"),
    "use_rslora": (True, False),
}
CONTAINERS = {"rank_pattern": dict, "alpha_pattern": dict, "modules_to_save": list}


class Update(NamedTuple):
    layer: str  # the tensor that changes, under Wan's name
    change: Callable[[torch.device], Tensor]  # in float32
    scale: float
    replaces: bool = False  # the change is a new value, and `scale` is how far the tensor moves towards it


def merge(tensor: Tensor, updates: Sequence[Update], device: torch.device) -> Tensor:
    """Merge LoRA updates into a tensor. The sum is formed in float32, so that it is rounded only once."""
    base = total = tensor.to(device, torch.float32)
    for update in updates:
        change = update.change(device).reshape(base.shape)
        # Separate ops, so that no device can fuse them.
        total = total + update.scale * (change - base if update.replaces else change)
    return total


def low_rank(lora: Weights, up: str, down: str, layer: str, shapes: Shapes, scale: float) -> Update:
    up_shape = lora.shapes[up]
    down_shape = lora.shapes[down]
    has_one_rank = min(len(up_shape), len(down_shape)) >= 2 and 0 < down_shape[0] == math.prod(up_shape[1:])
    if not has_one_rank or [up_shape[0], *down_shape[1:]] != shapes.get(layer):
        raise ValueError(f"{lora.origin} changes {layer} by {up_shape} x {down_shape}, but that is {shapes.get(layer)}")
    return Update(layer, partial(_product, lora, up, down), scale)


def full_rank(lora: Weights, name: str, layer: str, shapes: Shapes, scale: float = 1, replaces: bool = False) -> Update:
    if lora.shapes[name] != shapes.get(layer):
        raise ValueError(f"{name} in {lora.origin} is {lora.shapes[name]}, but {layer} is {shapes.get(layer)}")
    return Update(layer, partial(_read, lora, name), scale, replaces)


def _read(lora: Weights, name: str, device: torch.device) -> Tensor:
    return lora.read(name).to(device, torch.float32)


def _product(lora: Weights, up: str, down: str, device: torch.device) -> Tensor:
    """Return up @ down. It is summed in float64, so that the weights' digests are the same on any device."""
    return (_read(lora, up, device).flatten(1).double() @ _read(lora, down, device).flatten(1).double()).float()


class PeftConfig:
    """A checked PEFT config. Any enabled setting not known to be harmless is refused, so a future variant is too."""

    def __init__(self, settings: Mapping[str, Any], origin: object) -> None:
        self.origin = origin
        self.settings = {name: value for name, value in settings.items() if value is not None and name[:1] != "_"}
        known = APPLIED | SHOWN_BY_TENSORS | BOOKKEEPING | OF_TRAINING | OF_REFUSED_SETTINGS
        for name, value in sorted(self.settings.items(), key=lambda item: item[0] != "peft_type"):
            is_allowed = value in CHOICES[name] if name in CHOICES else name in known or not value
            if not is_allowed:
                raise ValueError(f"{origin} sets {name}={value!r}, which cannot be applied: {MERGE_FIRST}")
            kind = CONTAINERS.get(name, object)
            if not isinstance(value, kind):
                raise ValueError(f"{name} in {origin} must be a {kind.__name__}; got {value!r}")

    def scale(self, module: str, rank: int) -> float:
        """Return a layer's scale. `module` is its name in the model that PEFT adapted."""
        if (expected := self._setting(module, "rank_pattern", "r")) not in (None, rank):
            cure = "if it belongs to another LoRA, move it away"
            raise ValueError(f"{self.origin} gives {module} r={expected!r}, but its tensors have rank {rank}: {cure}")
        alpha = self._setting(module, "alpha_pattern", "lora_alpha")
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise ValueError(f"lora_alpha of {module} in {self.origin} must be a finite number; got {alpha!r}")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def saves_whole(self, tensor: str) -> bool:
        """Whether this tensor of the model was trained itself, beside the low-rank ones."""
        if tensor.endswith(".bias") and self.settings.get("bias", "none") != "none":
            return True
        return any(f"{module}." in tensor for module in self.settings.get("modules_to_save", ()))

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        for pattern, value in self.settings.get(patterns, {}).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            except re.error:
                raise ValueError(f"{patterns} in {self.origin} must hold regular expressions; got {pattern}") from None
        return self.settings.get(default)
