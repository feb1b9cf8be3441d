"""All that `specforce calibrate` chose, as a file: the steps, the refresh, the context and the arithmetic."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..context import parse
from ..engine import Generator, check_identity
from ..sampling.refresh import KVRefresh
from ..utils.files import check_format, read_json
from ..verifiers import ChunkWise, FixedBudget, Learned, RisingPlan, TrainingFree, Verifier

FORMAT = "specforce-calibration"
VERSION = 2
FIRST_LAYER = "first-layer"
BEST_REFRESH = "yes"  # the maps that ship with the model, or else the first layer
SHIPPED = Path(__file__).parents[1] / "pipeline" / "weights"
IDENTITY = ("model", "fingerprint", "signs", "width")
CHOICES = {"name": str, "options": dict, "context": list, "precision": str, "attention": str}
FIGURES = ("wanted_steps", "max_error", "steps", "held_out_steps", "held_out", "r_squared", "setting")
PLANS = ("mean_steps", "budget", "keep")  # rising shares, falling shares, and given ones
WRAPPERS = ("chunk_wise", "share", *PLANS, "refresh")
VERIFIERS = {"training-free": TrainingFree, "learned": Learned}  # those that load outside the commands


@dataclass(frozen=True)
class Recipe:
    path: Path
    identity: dict[str, Any]  # of the model that it is for
    name: str  # of a verifier or a method, as the commands have it
    settings: dict[str, Any]  # its options
    context: list[str]
    precision: str
    attention: str

    @classmethod
    def load(cls, path: "str | os.PathLike[str] | Recipe") -> "Recipe":
        """The files that it names lie relative to it."""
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
        return cls(path, identity, content["name"], settings, context, content["precision"], content["attention"])

    def check(self, model: Generator, other_weights: bool = False) -> None:
        check_identity(self.path, self.identity, model, other_weights)

    def options(self, model: Generator, other_weights: bool = False) -> dict[str, Any]:
        """Keywords of `generate`, for the model that it was made for. `precision` belongs to loading that."""
        self.check(model, other_weights)
        own = {name: value for name, value in self.settings.items() if name not in WRAPPERS}
        shipped = SHIPPED / str(self.identity.get("model"))
        if self.name not in VERIFIERS or (self.name == "learned" and "ratio" not in own and shipped.is_dir()):
            raise ValueError(f"{self.path} is for {self.name}, which only the commands load: use --recipe")
        if self.name == "learned":
            own["other_weights"] = other_weights or own.get("other_weights", False)
        try:
            verifier = wrapped(VERIFIERS[self.name](**own), self.settings, steps=4)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the options in {self.path} cannot be applied: {error}") from None
        refresh = named_refresh(self.settings.get("refresh"), shipped / "refresh.safetensors", other_weights)
        context = [parse(text) for text in self.context]
        return {"verifier": verifier, "refresh": refresh, "context": context, "attention": self.attention}


def invalid(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is not a valid calibration ({error}); `specforce calibrate` writes one")


def _check(path: Path, content: dict[str, Any]) -> None:
    check_format(path, content, FORMAT, VERSION)
    if unknown := sorted(content.keys() - {"format", "version", *IDENTITY, *CHOICES, *FIGURES}):
        raise ValueError(f"{unknown[0]!r} is none of its settings, {', '.join(CHOICES)}")
    for name, kind in CHOICES.items():
        if not isinstance(content.get(name), kind):
            raise ValueError(f"its {name} must be a {kind.__name__}; got {content.get(name)!r}")
    for name in ("smooth", "full_first_chunk", "chunk_wise", "other_weights"):
        value = content["options"].get(name, True)
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false; got {value!r}")
    if ":" in content["name"]:
        raise ValueError("it names a class, and a file may not run code")
    if "width" not in content:
        raise ValueError("it must have the width of its model")


def named_files(options: dict[str, Any]) -> dict[str, Path]:
    """The options that name one."""
    names = {option: str(options[option]) for option in ("path", "refresh") if option in options}
    if names.get("refresh", "").lower() in (FIRST_LAYER, BEST_REFRESH):
        del names["refresh"]
    return {option: Path(name).expanduser() for option, name in names.items()}


def moved(options: dict[str, Any], context: list[str], move: Callable[[Path], Any]) -> tuple[dict[str, Any], list[str]]:
    """Both, with each file that they name under another path."""
    heads = re.compile(r"(?i)(?<=forcing.kv:).+")
    context = [heads.sub(lambda file: str(move(Path(file[0]).expanduser())), str(text)) for text in context]
    return options | {option: str(move(file)) for option, file in named_files(options).items()}, context


def wrapped(verifier: Verifier, options: dict[str, Any], steps: int) -> Verifier:
    """Apply `chunk_wise`, `share` and the `PLANS`, which every verifier takes."""
    is_chunk_wise = options.get("chunk_wise", "share" in options)
    if is_chunk_wise + sum(plan in options for plan in PLANS) > 1:
        raise ValueError("a budget chooses single tokens, so it does not go with chunk_wise or with another budget")
    if is_chunk_wise:
        return ChunkWise(verifier, options.get("share"))
    if "share" in options:
        raise ValueError("share is a chunk-wise rule; got chunk_wise=no")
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
