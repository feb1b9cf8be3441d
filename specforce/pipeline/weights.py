"""The generator that a name stands for, and the window and the schedule that its weights do not record."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from ..engine.schedule import Schedule
from ..engine.window import Window
from ..models.families import PRESETS
from ..models.family import Family, Preset
from ..models.loading.folders import model_files
from ..models.loading.hub import fetch_file, fetch_folder
from ..models.loading.lora import Lora, Loras, as_loras, open_lora
from ..models.loading.sources import ADAPTERS, Source


def local_checkpoint(name: str | os.PathLike[str], weights: Source | None) -> Path:
    """The file or folder of a name that is no preset."""
    presets = ", ".join(PRESETS)
    if weights is not None:
        raise ValueError(f"weights go with a preset, one of {presets}; got {name}")
    checkpoint = Path(name).expanduser()
    if not checkpoint.exists():
        raise FileNotFoundError(f"a model must be a file, a folder or one of {presets}; got {name}")
    return checkpoint


def preset_weights(name: str, preset: Preset, weights: Source | None, lora: Loras | None) -> tuple[Source, list[Lora]]:
    """The generator and its LoRAs. The preset's own LoRA is fetched only with the preset's own generator."""
    loras = as_loras(lora)
    # Every LoRA is opened now, so that a bad one is refused before a download.
    entries = {entry for given in loras for entry in open_lora(given.source).held_entries}
    own = None if entries.intersection(ADAPTERS) else preset.lora
    if weights is not None:
        if own and isinstance(weights, str | os.PathLike):
            state = "and it is not fetched for local weights: see that it is given" if loras else "and none was given"
            warnings.warn(f"{name} is published with a LoRA, {own}, {state}", stacklevel=3)
        return weights, loras
    if preset.repo is None:
        assert preset.folder is not None
        return preset.folder, loras
    if preset.file is None:
        return fetch_folder(preset.repo, ["*.safetensors", "*.json"], "weights"), loras
    if own:
        loras = [Lora(fetch_file(preset.repo, own, "weights"), keeps_alpha=bool(loras)), *loras]
    return fetch_file(preset.repo, preset.file, "weights"), loras


def configured_window(family: Family, weights: Source, default: Window) -> Window:
    """`default`, with whatever the checkpoint's config.json says of the window."""
    config = model_files(Path(weights).expanduser())[1] if isinstance(weights, str | os.PathLike) else None
    if config is None:
        return default
    try:
        return replace(default, **family.configured_window(config))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the window in {config} cannot be applied ({error}): give window (--window)") from None


def notice_of_defaults(name: str, window: Window | None, schedule: Schedule | None) -> None:
    """Name the settings that a checkpoint got without the caller's word. Those that the caller chose are None."""
    settings = []
    cures = []
    if window is not None:
        settings.append(f"the window {window.chunk},{window.sink},{window.size} (chunk, sink, size)")
        cures.append("window= (--window)")
    if schedule is not None:
        timesteps = ",".join(f"{timestep:.0f}" for timestep in schedule.timesteps)
        settings.append(f"{schedule.steps} steps at the shifted timesteps {timesteps}")
        cures.append("schedule= (--timesteps)")
    if settings:
        cure = f"if it was trained otherwise, give {' or '.join(cures)}"
        warnings.warn(f"{name} is no preset, and runs with {' and '.join(settings)}: {cure}", stacklevel=3)
