"""A LoRA as named tensors, in the spellings of PEFT, diffusers, kohya and ComfyUI."""

import re
from collections import defaultdict

from ....utils.files import first_few
from ..sources import Weights
from .peft_config import MERGE_FIRST
from .scales import Scales
from .updates import Shapes, Update, full_rank, low_rank

PARTS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "up_bias",
    "lora_down.weight": "down",
    "lora_up.weight": "up",
    "lora.down.weight": "down",
    "lora.up.weight": "up",
}
DIFFERENCES = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}
ENTRY = re.compile(
    r"(?P<module>.+)\.(?:"
    r"(?P<factor>lora_[AB]|lora[_.](?:down|up))(?:\.(?P<adapter>[^.]+))?\.(?P<tensor>weight|bias)"
    r"|(?P<other>alpha|diff|diff_b|diff_m))"
)
KOHYA_PREFIX = re.compile(r"^(lora_unet|lycoris)_+")
# With bias="all", PEFT saves the biases of a module in modules_to_save twice more, and does not use these.
SPARE_BIAS = re.compile(r"\.(original_module|modules_to_save)\.(.+\.)?bias$")
VARIANTS = {"dora_scale": "DoRA", "lora_magnitude_vector": "DoRA", "hada_w1": "LoHa", "lokr_w1": "LoKr"}


def stored_updates(lora: Weights, names: list[str], shapes: Shapes, alpha: float | None) -> list[Update]:
    """What the entries `names` do to tensors of these shapes. Every entry is used, or this raises."""
    scales = Scales(lora, alpha)
    _check_one_plain_adapter(lora, names)
    names = [name for name in names if not (SPARE_BIAS.search(name) and scales.saves_whole(name))]
    whole = {name for name in names if name in shapes and scales.saves_whole(name)}
    updates = [full_rank(lora, name, name, shapes, replaces=True) for name in sorted(whole)]
    modules, left_over = _by_module([name for name in names if name not in whole], shapes)

    for module, parts in modules.items():
        for part, tensor in DIFFERENCES.items():
            layer = module if part == "diff" and module in shapes else f"{module}.{tensor}"
            if part in parts and layer in shapes:
                updates.append(full_rank(lora, parts.pop(part), layer, shapes))
        if "up" in parts and "down" in parts and f"{module}.weight" in shapes:
            down = parts.pop("down")
            product = low_rank(lora, parts.pop("up"), down, f"{module}.weight", shapes, 1)
            scale = scales.of(down, parts.pop("alpha", None))
            updates.append(product._replace(scale=scale))
            if "up_bias" in parts:
                updates.append(full_rank(lora, parts.pop("up_bias"), f"{module}.bias", shapes, scale))
        left_over += parts.values()

    if left_over or not updates:
        raise ValueError(f"{lora.origin} is no LoRA of this model; left over: {first_few(left_over) or 'none'}")
    return updates


def _check_one_plain_adapter(lora: Weights, names: list[str]) -> None:
    for name in names:
        for mark, variant in VARIANTS.items():
            if mark in name:
                raise ValueError(f"{lora.origin} is a {variant} ({name}), which cannot be applied: {MERGE_FIRST}")
    adapters = {match["adapter"] for name in names if (match := ENTRY.fullmatch(name))} - {None}
    if len(adapters) > 1:
        problem = f"{lora.origin} holds the adapters {first_few(sorted(adapters))}, and not which of them are active"
        raise ValueError(f"{problem}: pass the module itself, or save each alone")


def _by_module(names: list[str], shapes: Shapes) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Each module's entries by the part that they play, and the entries that play none."""
    known = {*shapes, *(name.rpartition(".")[0] for name in shapes)}
    from_kohya = {module.replace(".", "_"): module for module in known}
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    left_over = []
    for name in names:
        if match := ENTRY.fullmatch(name):
            parts = modules[from_kohya.get(KOHYA_PREFIX.sub("", match["module"]).replace(".", "_"), match["module"])]
            part = match["other"] or PARTS.get(f"{match['factor']}.{match['tensor']}")
            if part and part not in parts:
                parts[part] = name
                continue
        left_over.append(name)
    return modules, left_over
