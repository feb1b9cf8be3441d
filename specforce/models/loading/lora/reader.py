"""Reading adapters as they are published: their names, their scales and their tensors."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ....utils.files import first_few, read_json
from ..sources import ADAPTERS, Source, Weights, adapter_file, parse_settings
from .live import LiveAdapters
from .updates import MERGE_FIRST, PeftConfig, Shapes, Update, full_rank, low_rank

CONFIG_FILE = "adapter_config.json"
DIFFUSERS_METADATA = "lora_adapter_metadata"
KOHYA_ALPHA = "ss_network_alpha"
ALPHAS = (KOHYA_ALPHA, "alpha", "lora_alpha", "network_alpha")  # in a header
# Any other entry with such a word in its name, or with an alpha inside it, may set a scale in a way that is unknown.
SCALE_NAME = re.compile(r"(?<![a-z])(alphas?|scale|scaling|strength|multiplier|rs_?lora)(?![a-z])", re.IGNORECASE)
INNER_ALPHA = re.compile(r"""["'](\w+_)?alpha["']\s*:""")
OF_TRAINING = re.compile(r"^ss_|guidance|cfg|loss|noise|grad|sampl", re.IGNORECASE)
CURE = "give lora_alpha (--lora-alpha), which sets the scale to alpha / rank"
SAVED_PREFIX = re.compile(r"^(base_model\.model|transformer|diffusion_model)\.")
PARTS = {"A.weight": "down", "B.weight": "up", "B.bias": "up_bias", "down.weight": "down", "up.weight": "up"}
DIFFERENCES = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}
ENTRY = re.compile(
    r"(?P<module>.+)\.(?:"
    r"lora(?:_|\.(?=down|up))(?P<factor>A|B|down|up)(?:\.(?P<adapter>[^.]+))?\.(?P<tensor>weight|bias)"
    r"|(?P<other>alpha|diff|diff_b|diff_m))"
)
KOHYA_PREFIX = re.compile(r"^(lora_unet|lycoris)_+")
# With bias="all", PEFT saves the biases of a module in modules_to_save twice more, and does not use these.
SPARE_BIAS = re.compile(r"\.(original_module|modules_to_save)\.(.+\.)?bias$")
VARIANTS = {"dora_scale": "DoRA", "lora_magnitude_vector": "DoRA", "hada_w1": "LoHa", "lokr_w1": "LoKr"}


class Scales:
    """Finds a LoRA's scales: by the caller's alpha, else a layer's alpha tensor, else the header and config, which must
    agree.
    """

    def __init__(self, lora: Weights, alpha: float | None) -> None:
        self.lora = lora
        self.alpha = alpha
        self.config = _peft_config(lora)
        if alpha is None:
            for name, text in lora.metadata.items():
                if name in (*ALPHAS, DIFFUSERS_METADATA) or OF_TRAINING.search(name):
                    continue
                neutral = ("", "none", "false") if "alpha" in name.lower() else ("", "none", "false", "1", "1.0")
                if (SCALE_NAME.search(name) and text.lower() not in neutral) or INNER_ALPHA.search(text):
                    raise ValueError(f"{lora.origin} has {name}={text[:60]}, which may set its scale: {CURE}")

    def of(self, down: str, alpha_tensor: str | None) -> float:
        """Return the scale of the layer that has these entries."""
        rank = self.lora.shapes[down][0]
        if self.alpha is not None:
            return self.alpha / rank
        if alpha_tensor:
            alpha = self.lora.read(alpha_tensor, any_dtype=True).double()
            if alpha.numel() != 1 or not alpha.isfinite():
                raise ValueError(f"{alpha_tensor} in {self.lora.origin} must be one finite number; got {alpha}")
            return float(alpha) / rank
        stated = {alpha / rank for alpha in self._header_alphas(down)}
        if self.config:
            stated.add(self.config.scale(self._peft_name(down).partition(".lora")[0], rank))
        if len(stated) > 1:
            raise ValueError(f"{self.lora.origin} states different scales for {down}, {sorted(stated)}: {CURE}")
        return stated.pop() if stated else 1

    def saves_whole(self, name: str) -> bool:
        return self.config is not None and self.config.saves_whole(self._peft_name(name))

    def _peft_name(self, name: str) -> str:
        return SAVED_PREFIX.sub("", self.lora.stored_name(name))

    def _header_alphas(self, down: str) -> Iterator[float]:
        header = self.lora.metadata
        # musubi-tuner's converter to lora_A and lora_B multiplies the scale into them, and copies the old header.
        is_converted = ".lora_A." in down and header.get("ss_network_module", "").endswith("lora_wan")
        for name in ALPHAS:
            if header.get(name, "None") == "None" or (name == KOHYA_ALPHA and is_converted):
                continue
            try:
                alpha = float(header[name])
            except ValueError:  # such as "Dynamic", after resizing
                alpha = math.nan
            if not math.isfinite(alpha):
                raise ValueError(f"{self.lora.origin} has {name}={header[name]} and layers without an alpha: {CURE}")
            if alpha or name != KOHYA_ALPHA:  # kohya's 0 means the rank
                yield alpha


def _peft_config(lora: Weights) -> PeftConfig | None:
    if text := lora.metadata.get(DIFFUSERS_METADATA):
        origin = f"{DIFFUSERS_METADATA} of {lora.origin}"
        settings = {name.removeprefix("transformer."): value for name, value in parse_settings(text, origin).items()}
        if own := {name: value for name, value in settings.items() if "." not in name}:  # not another network's
            return PeftConfig(own, origin)
    if KOHYA_ALPHA in lora.metadata or any(name.endswith(".alpha") for name in lora.shapes):
        return None  # PEFT did not write this file, so a config beside it is another's
    if lora.files and (file := lora.files[0].with_name(CONFIG_FILE)).is_file():
        return PeftConfig(read_json(file), file)
    return None


def stored_updates(lora: Weights, names: list[str], shapes: Shapes, alpha: float | None) -> list[Update]:
    """Return the updates that the entries `names` make to tensors of these shapes. Raise if any entry is unused."""
    scales = Scales(lora, alpha)
    for name in names:
        for mark, variant in VARIANTS.items():
            if mark in name:
                raise ValueError(f"{lora.origin} is a {variant} ({name}), which cannot be applied: {MERGE_FIRST}")
    adapters = {match["adapter"] for name in names if (match := ENTRY.fullmatch(name))} - {None}
    if len(adapters) > 1:
        problem = f"{lora.origin} holds the adapters {first_few(sorted(adapters))}, and not which of them are active"
        raise ValueError(f"{problem}: pass the module itself, or save each alone")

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


def _by_module(names: list[str], shapes: Shapes) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return each module's entries by their role, and the entries that have none."""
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


class Lora(NamedTuple):
    """A LoRA to merge: where it comes from, and its strength."""

    source: Source
    strength: float = 1.0
    keeps_alpha: bool = False  # ignore the caller's `lora_alpha`, which is meant for the other LoRAs


Loras = Source | tuple[Source, float] | Sequence[Source | tuple[Source, float] | Lora]


def as_loras(given: Loras | None) -> list[Lora]:
    """Return a list of `Lora`s from any form of the argument `lora`."""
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
    """Return every file that these LoRAs may be read from."""
    paths = [Path(lora.source).expanduser() for lora in as_loras(given) if isinstance(lora.source, str | os.PathLike)]
    files = [adapter_file(path) if path.is_dir() else path for path in paths]
    return files + [file.with_name(CONFIG_FILE) for file in files]


def open_lora(source: Source) -> Weights:
    """Open a LoRA's file, folder, state dict or module."""
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_dir():
        source = adapter_file(path)
    return Weights(source, ADAPTERS)


def read_lora(lora: Lora, shapes: Shapes, alpha: float | None) -> list[Update]:
    """Return the updates that a LoRA makes to a model whose tensors have these shapes."""
    weights = open_lora(lora.source)
    alpha = None if lora.keeps_alpha else alpha
    if live := _live(lora.source, weights):
        updates = live.all_updates(shapes, alpha)
    else:
        updates = stored_updates(weights, list(weights.shapes), shapes, alpha)
    return [update._replace(scale=update.scale * float(lora.strength)) for update in updates]


def with_held_lora(loras: list[Lora], source: Source, weights: Weights, entry: str | None) -> list[Lora]:
    """Prepend the LoRA that a checkpoint holds beside its generator to `loras`, unless one of them replaces it."""
    held = sorted(name for name in map(str, weights.held_entries) if re.fullmatch(r"(generator\w*_)?lora\w*", name))
    if not held or any(open_lora(lora.source).held_entries.intersection(ADAPTERS) for lora in loras):
        return loras
    if held != list(ADAPTERS) or entry not in (None, "generator"):
        problem = f"{weights.origin} also holds {first_few(held)}, which may not belong to the chosen generator"
        cure = f"give a file with a {ADAPTERS[0]} entry as lora (--lora), with a strength of 0 to leave it out"
        raise ValueError(f"{problem}: {cure}")
    return [Lora(weights.files[0] if weights.files else source, keeps_alpha=bool(loras)), *loras]


def split_own_lora(source: Source, weights: Weights, alpha: float | None) -> tuple[dict[str, str], list[Update]]:
    """Split weights that may hold adapters: return each model tensor's entry, and the adapters' updates."""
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
    if is_peft and alpha is None and not (_peft_config(weights) or weights.metadata.keys() & ALPHAS):
        problem = f"{weights.origin} holds a PEFT adapter, but neither its alpha nor whether it is merged"
        raise ValueError(f"{problem}: pass the module itself, or give lora_alpha (--lora-alpha), 0 if it is merged")
    return tensors, updates


def _live(source: Source, weights: Weights) -> LiveAdapters | None:
    if not isinstance(source, nn.Module):
        return None
    live = LiveAdapters(source, weights)
    return live if live.layers or live.copies else None
