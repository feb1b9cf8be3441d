"""Where the tools that write LoRAs keep their scales."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from ....utils.files import read_json
from ..sources import Weights, parse_settings
from .peft_config import PeftConfig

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


class Scales:
    """The caller's alpha decides, else a layer's alpha tensor, else the header and the config, which must agree."""

    def __init__(self, lora: Weights, alpha: float | None) -> None:
        self.lora = lora
        self.alpha = alpha
        self.config = _peft_config(lora)
        if alpha is None:
            self._refuse_unknown_scales()

    @property
    def is_stated(self) -> bool:
        return self.alpha is not None or self.config is not None or bool(self.lora.metadata.keys() & ALPHAS)

    def of(self, down: str, alpha_tensor: str | None) -> float:
        """The scale of the layer that has these entries."""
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

    def _refuse_unknown_scales(self) -> None:
        for name, text in self.lora.metadata.items():
            if name in (*ALPHAS, DIFFUSERS_METADATA) or OF_TRAINING.search(name):
                continue
            neutral = ("", "none", "false") if "alpha" in name.lower() else ("", "none", "false", "1", "1.0")
            if (SCALE_NAME.search(name) and text.lower() not in neutral) or INNER_ALPHA.search(text):
                raise ValueError(f"{self.lora.origin} has {name}={text[:60]}, which may set its scale: {CURE}")


def config_beside(file: Path) -> Path:
    return file.with_name(CONFIG_FILE)


def _peft_config(lora: Weights) -> PeftConfig | None:
    if text := lora.metadata.get(DIFFUSERS_METADATA):
        origin = f"{DIFFUSERS_METADATA} of {lora.origin}"
        settings = {name.removeprefix("transformer."): value for name, value in parse_settings(text, origin).items()}
        if own := {name: value for name, value in settings.items() if "." not in name}:  # not another network's
            return PeftConfig(own, origin)
    if KOHYA_ALPHA in lora.metadata or any(name.endswith(".alpha") for name in lora.shapes):
        return None  # PEFT did not write this file, so a config beside it is another's
    if lora.files and (file := config_beside(lora.files[0])).is_file():
        return PeftConfig(read_json(file), file)
    return None
