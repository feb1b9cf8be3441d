"""Recipes: the files in which `specforce calibrate` saves the steps, KV refresh, context policies and precision."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine import Generator, check_identity
from ..models.precision import PRECISIONS
from ..ops.attention.registry import KERNELS
from ..sampling.refresh import KVRefresh
from ..utils.files import check_format, read_json
from ..verifiers import ChunkWise, FixedBudget, RisingPlan, Verifier

FORMAT = "specforce-calibration"
VERSION = 2
FIRST_LAYER = "first-layer"
BEST_REFRESH = "yes"  # the maps that ship with the model, or else the first layer
IDENTITY = ("model", "fingerprint", "signs", "width")
CHOICES = {"name": str, "options": dict, "context": list, "precision": str, "attention": str}
FIGURES = ("wanted_steps", "max_error", "steps", "held_out_steps", "held_out", "r_squared", "setting")
# Options that set a step plan: by mean steps with rising shares, by mean steps with falling shares, or by shares.
PLANS = ("mean_steps", "budget", "keep")


@dataclass(frozen=True)
class Recipe:
    """The content of a recipe file."""

    path: Path
    identity: dict[str, Any]  # identifies the model that the recipe is for
    name: str  # the name in the method spec
    settings: dict[str, Any]  # the options in the method spec
    context: list[str]
    precision: str
    attention: str
    # The steps of each chunk after the first, in the schedule calibrated on. Early releases did not record it.
    steps: int | None

    @classmethod
    def load(cls, path: "str | os.PathLike[str] | Recipe") -> "Recipe":
        """Read a recipe. The files that it names are relative to its folder."""
        if isinstance(path, Recipe):
            return path
        path = Path(path).expanduser()
        try:
            content = {"context": [], "precision": "native", "attention": "auto"} | read_json(path)
            _check(path, content)
        except ValueError as error:
            raise invalid(path, error) from None
        settings, context = moved(content["options"], content["context"], lambda file: path.parent / file)
        identity = {name: content[name] for name in IDENTITY if name in content}
        steps = _recorded_steps(content)
        keep = settings.get("keep")
        # Release 0.1.0 padded a plan with zeros, up to the steps of a longer first chunk.
        if steps and isinstance(keep, list) and not any(keep[steps - 1 :]):
            settings["keep"] = keep[: steps - 1]
        arithmetic = content["precision"], content["attention"]
        return cls(path, identity, content["name"], settings, context, *arithmetic, steps)

    def check(self, model: Generator, other_weights: bool = False, steps: int | None = None) -> None:
        """Raise if the recipe is for another model, or for other `steps` per later chunk, if those are given."""
        check_identity(self.path, self.identity, model, other_weights)
        if steps is not None:
            self.check_steps(steps)

    def check_steps(self, steps: int) -> None:
        if self.steps not in (None, steps):
            raise ValueError(f"{self.path} is for a schedule of {self.steps} steps; got one of {steps}")


def _recorded_steps(content: dict[str, Any]) -> int | None:
    """Return the steps per later chunk, parsed from the schedule's repr in `setting`; None if it is not there."""
    setting = content.get("setting")
    schedule = setting.get("schedule") if isinstance(setting, dict) else None
    match = re.match(r"Schedule\(timesteps=\((.*?),?\)", str(schedule))
    return len(match[1].split(",")) if match else None


def invalid(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is not a valid calibration ({error}); `specforce calibrate` writes one")


def _check(path: Path, content: dict[str, Any]) -> None:
    check_format(path, content, FORMAT, VERSION)
    if unknown := sorted(content.keys() - {"format", "version", *IDENTITY, *CHOICES, *FIGURES}):
        raise ValueError(f"{unknown[0]!r} is not a recipe setting; the settings are {', '.join(CHOICES)}")
    for name, kind in CHOICES.items():
        if not isinstance(content.get(name), kind):
            raise ValueError(f"its {name} must be a {kind.__name__}; got {content.get(name)!r}")
    for name, known in (("precision", PRECISIONS), ("attention", ("auto", *KERNELS))):
        if content[name] not in known:
            raise ValueError(f"its {name} must be one of {', '.join(known)}; got {content[name]!r}")
    for name in ("smooth", "full_first_chunk", "chunk_wise", "other_weights"):
        value = content["options"].get(name, True)
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false; got {value!r}")
    if ":" in content["name"]:
        raise ValueError("it names a class, and a file may not run code")
    if "width" not in content:
        raise ValueError("it must have the width of its model")


def named_files(options: dict[str, Any]) -> dict[str, Path]:
    """Return the options that name a file, as paths."""
    names = {option: str(options[option]) for option in ("path", "refresh") if option in options}
    if names.get("refresh", "").lower() in (FIRST_LAYER, BEST_REFRESH):
        del names["refresh"]
    return {option: Path(name).expanduser() for option, name in names.items()}


def moved(options: dict[str, Any], context: list[str], move: Callable[[Path], Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `options` and `context` with `move` applied to the path of each file that they name."""
    heads = re.compile(r"(?i)(?<=forcing.kv:).+")
    context = [heads.sub(lambda file: str(move(Path(file[0]).expanduser())), str(text)) for text in context]
    return options | {option: str(move(file)) for option, file in named_files(options).items()}, context


def wrapped(verifier: Verifier, options: dict[str, Any], steps: int) -> Verifier:
    """Wrap a verifier for the options that every verifier takes: `chunk_wise`, `share` and the `PLANS`."""
    is_chunk_wise = options.get("chunk_wise", "share" in options)
    if is_chunk_wise + sum(plan in options for plan in PLANS) > 1:
        raise ValueError(f"a method spec takes only one of chunk_wise, {', '.join(PLANS)}; got {', '.join(options)}")
    if is_chunk_wise:
        return ChunkWise(verifier, options.get("share"))
    if "share" in options:
        raise ValueError("share applies only to a chunk-wise verifier; got chunk_wise=no")
    if "mean_steps" in options:
        return RisingPlan(verifier, options["mean_steps"])
    if "keep" in options:
        return FixedBudget(verifier, options["keep"])
    return FixedBudget.for_mean_steps(verifier, options["budget"], steps) if "budget" in options else verifier


def named_refresh(name: str | None, shipped: Path | None, other_weights: bool) -> KVRefresh | None:
    if name is None:
        return None
    if name.lower() == BEST_REFRESH and shipped and shipped.is_file():
        return KVRefresh(shipped, other_weights=other_weights)
    return KVRefresh(named_files({"refresh": name}).get("refresh"), other_weights=other_weights)
