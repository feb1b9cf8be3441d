"""The catalogue of verifiers and methods by name. The commands know each one only through its entry here."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from .. import verifiers
from ..engine import Generator
from ..models.family import Preset
from ..sampling.sampler import Method
from ..verifiers import FixedBudget, Verifier

Parsers = dict[str, Callable[[str], Any]]  # for each option, the function that parses its text
Values = dict[str, Any]  # by option


def boolean(text: str) -> bool:
    if text.lower() in ("yes", "true", "on", "1"):
        return True
    if text.lower() in ("no", "false", "off", "0"):
        return False
    raise ValueError(f"expected yes or no; got {text!r}")


def shares(text: str) -> list[float]:
    """Parse a step plan's shares, from 0.15/0.25/0.6 or from a recipe's list."""
    return [float(share) for share in text.strip("[]").replace(",", "/").split("/") if text != "[]"]


VERIFIER_WRAPPERS: Parsers = {
    "chunk_wise": boolean,
    "share": float,
    "mean_steps": float,
    "budget": float,
    "keep": shares,
    "refresh": str,
}


@dataclass(frozen=True)
class Target:
    """The model that an entry is built for, and what its preset suggests."""

    model: Generator
    steps: int
    preset: Preset
    verifier: Verifier | None  # the pipeline's default
    head: Path | None  # a learned verifier's weights, if the model ships any
    # Loads another preset or checkpoint, on the same device and in the same dtype.
    load_model: Callable[[str], Generator]
    refresh_maps: Path | None = None  # the maps that ship with the model
    later_steps: int | None = None  # the steps of each chunk after the first; None while the schedule is not known

    def budgeted(self, verifier: Verifier, mean_steps: float) -> Verifier:
        return FixedBudget.for_mean_steps(verifier, mean_steps, self.steps)


@dataclass(frozen=True)
class Entry:
    """A catalogue entry: how the command line names, builds and calibrates a verifier or a method.

    name:       in lower case, with hyphens
    build:      called with the options as keywords; usually the class
    options:    each option's parser. The first may be given without its name. One named `path` must be a file
    knobs:      the options that calibration sets
    turn:       maps an amount to the knobs' values, where more saves more steps and 0 is a first guess.
                Without it, calibration multiplies the knobs' defaults by exp(amount)
    defaults:   maps the `Target` to the options' defaults. A value of None means no default
    required:   the options, besides the knobs, that must have a value
    arguments:  maps the options and the `Target` to the keywords of `build`, where those differ
    """

    name: str
    build: Callable[..., Verifier | Method | None]
    options: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)
    knobs: tuple[str, ...] = ()
    turn: Callable[[float], Values] | None = None
    defaults: Callable[[Target], Values] = lambda target: {}
    required: tuple[str, ...] = ()
    arguments: Callable[[Values, Target], Values] = lambda options, target: options
    is_verifier: bool = False  # a verifier also takes the options of VERIFIER_WRAPPERS
    fits_polynomial: bool = False  # calibration first fits its `slope` and `offset`
    code_options: tuple[str, ...] = ()  # options that name code to import, which a recipe file may not set

    def __post_init__(self) -> None:
        for option in (*self.knobs, *self.required, *self.code_options):
            if option not in self.options:
                raise ValueError(f"{option} must be among the options of {self.name}; got {', '.join(self.options)}")

    @property
    def parsers(self) -> Parsers:
        """The parsers of the entry's own options, and of those that the commands apply around it."""
        wrappers: Parsers = VERIFIER_WRAPPERS if self.is_verifier else {}
        return {**self.options, **wrappers, "clean_pass": boolean}

    def refuse_without(self, option: str) -> NoReturn:
        """Raise the error for a method spec that lacks `option`."""
        message = f"{self.name} needs {option}, as in {self.name}:{option}=..."
        if option in self.knobs:
            message += "; `specforce calibrate` finds it"
        raise ValueError(message)


CATALOGUE: dict[str, Entry] = {}


def add_entry(entry: Entry) -> Entry:
    """Register an entry, so that method specs can name it, and return it."""
    if entry.name != _spelling(entry.name) or entry.name in CATALOGUE:
        raise ValueError(f"an entry needs a new name, in lower case with hyphens; got {entry.name!r}")
    CATALOGUE[entry.name] = entry
    return entry


def find_entry(name: str) -> Entry:
    name = _spelling(name)
    if name not in CATALOGUE:
        raise ValueError(f"a verifier or method must be one of {', '.join(sorted(CATALOGUE))}; got {name!r}")
    return CATALOGUE[name]


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def find_function(name: str) -> Callable[..., Any]:
    """Import the function named as module:function or module.function. The current folder is searched too."""
    module, _, function = name.replace(":", ".").rpartition(".")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = getattr(importlib.import_module(module), function, None) if module else None
    if not callable(found):
        raise ValueError(f"expected module:function, naming a function that exists; got {name!r}")
    return found


SHARED_OPTIONS: Parsers = {"smooth": boolean, "full_first_chunk": boolean}


def _add_verifier(name: str, verifier: type[Verifier], options: Parsers, **fields: Any) -> Entry:
    """Register a verifier. Unless `fields` say otherwise, its knob is `epsilon`, with the preset's default."""
    usual: Values = {"knobs": ("epsilon",), "defaults": lambda target: {"epsilon": target.preset.epsilon}}
    return add_entry(Entry(name, verifier, options | SHARED_OPTIONS, is_verifier=True, **usual | fields))


_add_verifier(
    "training-free",
    verifiers.TrainingFree,
    {"redundancy": float, "stability": float},
    knobs=("redundancy", "stability"),
    defaults=lambda target: {knob: getattr(target.preset.verifier, knob) for knob in ("redundancy", "stability")},
)
_add_verifier(
    "learned",
    verifiers.Learned,
    {"path": str, "ratio": float, "epsilon": float, "other_weights": boolean},
    defaults=lambda target: {"path": target.head, "ratio": target.preset.head_ratio, "epsilon": target.preset.epsilon},
    required=("path",),
)
_add_verifier("oracle", verifiers.Oracle, {"epsilon": float})
_add_verifier("temporal-difference", verifiers.TemporalDifference, {"epsilon": float})
_add_verifier("channel-variance", verifiers.ChannelVariance, {"epsilon": float})
add_entry(Entry("default", lambda own: own, arguments=lambda _, target: {"own": target.verifier}, is_verifier=True))
add_entry(Entry("none", lambda: None))
