"""Finding a model's weights by name, and the window and schedule that the weights do not record."""

import os
from dataclasses import replace
from pathlib import Path

from ..engine import Schedule, Window
from ..models.families import PRESETS
from ..models.family import Family, Preset
from ..models.loading.hub import fetch_file, fetch_folder
from ..models.loading.lora import Lora, Loras, as_loras, open_lora
from ..models.loading.sources import ADAPTERS, GENERATORS, Source, Weights, model_files

NO_LORA = "none"  # as a LoRA, this name leaves out the preset's own
GIVE_STEPS = "schedule (--timesteps; the usual four are 1000,750,500,250, or Schedule.shifted())"


def local_checkpoint(name: str | os.PathLike[str], weights: Source | None) -> Path:
    """Return the file or folder for a model name that is not a preset."""
    presets = ", ".join(PRESETS)
    if weights is not None:
        raise ValueError(f"weights (--weights) needs the model to be a preset, one of {presets}; got {name}")
    checkpoint = Path(name).expanduser()
    if not checkpoint.exists():
        raise FileNotFoundError(f"a model must be a file, a folder or one of {presets}; got {name}")
    return checkpoint


def known_preset(checkpoint: Path) -> str | None:
    """Return the preset that publishes this file, judging by its name and, where two share a name, by its folder."""
    files = {Path(preset.file): name for name, preset in reversed(PRESETS.items()) if preset.file and preset.entry}
    namesakes = [file for file in files if file.name == checkpoint.name]
    found = [file for file in namesakes if len(namesakes) == 1 or checkpoint.absolute().match(str(file))]
    return files[found[0]] if found else None


def preset_weights(name: str, preset: Preset, weights: Source | None, lora: Loras | None) -> tuple[Source, list[Lora]]:
    """Return the generator's weights and LoRAs. The preset's LoRA is fetched only with the preset's own generator."""
    given = as_loras(lora)
    loras = [each for each in given if not (isinstance(each.source, str) and each.source.lower() == NO_LORA)]
    # Every LoRA is opened now, so that a bad one is refused before a download.
    entries = {entry for each in loras for entry in open_lora(each.source).held_entries}
    own = None if entries.intersection(ADAPTERS) or len(loras) < len(given) else preset.lora
    if weights is not None:
        is_file = isinstance(weights, str | os.PathLike)
        if own and is_file and ADAPTERS[0] not in Weights(weights, GENERATORS, preset.entry).held_entries:
            cure = f'give its file as lora (--lora), or "{NO_LORA}" if these weights need none'
            raise ValueError(f"{name} is published with a LoRA, {own}, which is not fetched for local weights: {cure}")
        return weights, loras
    if preset.repo is None:
        assert preset.folder is not None
        return preset.folder, loras
    if preset.file is None:
        return fetch_folder(preset.repo, ["*.safetensors", "*.json"], "weights"), loras
    if own:
        loras = [Lora(fetch_file(preset.repo, own, "weights"), keeps_alpha=bool(loras)), *loras]
    return fetch_file(preset.repo, preset.file, "weights"), loras


def checkpoint_window(family: Family, weights: Source, default: Window | None) -> Window:
    """Return the preset's `default` window, updated from any config.json: weights do not record their window."""
    config = model_files(Path(weights).expanduser())[1] if isinstance(weights, str | os.PathLike) else None
    said = {} if config is None else family.configured_window(config)
    if default is None and len(said) < 3:
        usual = "3,3,12 is LongLive's, and 3,0,21 Self-Forcing's"
        cure = f"give window (--window chunk,sink,size; {usual}), and {GIVE_STEPS}"
        raise ValueError(f"{weights} does not say its window: {cure}")
    try:
        return replace(default or Window(), **said)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the window in {config} cannot be applied ({error}): give window (--window)") from None


def checkpoint_schedule(weights: Source, default: Schedule | None) -> Schedule:
    """Return the preset's schedule, or raise if there is none: weights do not record the steps that they take."""
    if default is None:
        raise ValueError(f"{weights} does not say its steps: give {GIVE_STEPS}")
    return default
