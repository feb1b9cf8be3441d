"""Verifiers and methods as text, NAME[:VALUE,OPTION=VALUE,...], for command lines and calibration files."""

import ast
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ..engine import Generator, check_identity
from ..generation import as_method
from ..method import Method
from ..methods import catalogue
from ..methods.catalogue import CATALOGUE, Entry, Parsers, Target, Values, boolean, find_entry, find_function
from ..refresh import KVRefresh
from ..utils.files import content_digest, file_digest
from ..verifiers import ChunkWise, FixedBudget, Verifier
from .pipeline import Pipeline

FIRST_LAYER = "first-layer"
BEST_REFRESH = "yes"  # the maps that ship with the model, or else the first layer
FORMS: dict[object, str] = {float: "NUMBER", int: "INTEGER", boolean: "yes|no"}
PARSERS: Parsers = {"bool": boolean, "int": int, "float": float, "str": str}  # by a constructor's annotation


@dataclass(frozen=True)
class Policy:
    """A catalogue entry's name, with the options that a user or a calibration gave it."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    shares: Sequence[float] | None = None  # of a fixed budget: those kept after each step but the last
    calibration: tuple[Path, dict[str, Any]] | None = None  # the file that it is from, and the model that is for

    @classmethod
    def parse(cls, text: "str | Policy") -> "Policy":
        if isinstance(text, Policy):
            return text
        name, _, rest = text.partition(":")
        named_class = re.fullmatch(r"([A-Za-z_][\w.]*:[A-Za-z_]\w*)(?:[:,](.*))?", text.strip())
        if named_class and name.strip().lower().replace("_", "-") not in CATALOGUE:
            name, rest = named_class.groups("")
        parts = [part.partition("=") for part in rest.split(",") if part.strip()]
        return cls.checked(name, [(key, value) if equals else (None, key) for key, equals, value in parts])

    @classmethod
    def checked(cls, name: str, entries: list[tuple[str | None, Any]]) -> "Policy":
        """From pairs of option and value. An option of None is the first."""
        entry = _entry(name)
        parsers = entry.parsers
        options = {}
        for key, value in entries:
            option = next(iter(parsers)) if key is None else key.strip().lower().replace("-", "_")
            try:
                if option in options:
                    raise KeyError(option)
                options[option] = parsers[option](str(value).strip())
            except (KeyError, ValueError):
                forms = ", ".join(f"{key}={FORMS.get(parser, 'TEXT')}" for key, parser in parsers.items())
                raise ValueError(f"{entry.name} takes, once each: {forms}. Got {option}={value}") from None
        return cls(entry.name, options)

    def __str__(self) -> str:
        return self.text("")

    def text(self, numbers: str = ".4g") -> str:
        def shown(value: Any) -> str:
            if isinstance(value, bool):
                return "yes" if value else "no"
            return format(value, numbers if isinstance(value, float) else "")

        options = ",".join(f"{key}={shown(value)}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    @property
    def files(self) -> dict[str, Path]:
        """The options that name one."""
        named = {option: self.options[option] for option in ("path", "refresh") if option in self.options}
        return {option: Path(name).expanduser() for option, name in named.items() if not _is_refresh_word(option, name)}

    @property
    def is_chunk_wise(self) -> bool:
        return self.options.get("chunk_wise", "share" in self.options)

    @property
    def inputs(self) -> list[str]:
        """Besides `files`, all that may name something to read: its other options' text, and its code's source."""
        texts = {name: value for name, value in self.options.items() if isinstance(value, str)}
        code = [texts[name] for name in self.entry.code_options if re.search("[.:]", texts.get(name, ""))]
        code += [self.name] if ":" in self.name else []
        others = [text for name, text in texts.items() if name not in ("path", "refresh")]
        return [*others, *(source_file(find_function(name)) for name in code)]

    @property
    def key(self) -> str:
        """For a journal: it changes with the content of any file that the policy names."""
        return " ".join([str(self), *map(file_digest, self.files.values()), *content_digest(*self.inputs).split()])

    def updated(self, **options: Any) -> "Policy":
        return replace(self, options=self.options | options)

    def with_refresh(self, refresh: str) -> "Policy":
        if not self.is_verifier:
            raise ValueError(f"--refresh needs a verifier; got {self.name}")
        policy = self.updated(refresh=refresh)
        if "refresh" in policy.files and not policy.files["refresh"].is_file():
            raise FileNotFoundError(f"--refresh must name a file, or {FIRST_LAYER}; got {refresh}")
        return policy

    def with_budget(self, mean_steps: float | None, shares: Sequence[float] | None) -> "Policy":
        if not self.is_verifier or self.is_chunk_wise:
            cure = f"for {self}, use `specforce calibrate`"
            raise ValueError(f"--mean-steps and --budget need a token-wise verifier; {cure}")
        if "budget" in self.options or None not in (shares, mean_steps):
            raise ValueError("give one budget: --mean-steps or --budget")
        return replace(self, shares=shares) if shares else self.updated(budget=mean_steps)

    @property
    def entry(self) -> Entry:
        return _entry(self.name)

    @property
    def is_verifier(self) -> bool:
        return self.entry.is_verifier

    @property
    def is_open(self) -> bool:
        """Whether its cost is still to be chosen: it has knobs, and neither they nor a budget are set."""
        if self.is_verifier and (self.shares or "budget" in self.options):
            return False
        knobs = self.entry.knobs
        return bool(knobs) and not any(knob in self.options for knob in knobs)

    @property
    def clean_pass(self) -> bool:
        return self.options.get("clean_pass", True)

    def turned(self, pipe: Pipeline, amount: float) -> "Policy":
        """With its knobs set. A larger `amount` saves more steps; 0 is the preset's, or a first guess."""
        entry = self.entry
        if entry.turn is not None:
            knobs = entry.turn(amount)
        else:
            defaults = self._defaults(_target(pipe))
            knobs = {knob: defaults[knob] * math.exp(amount) for knob in entry.knobs}
        return self.updated(**{knob: float(f"{value:.5g}") for knob, value in knobs.items()})

    def method(self, pipe: Pipeline, other_weights: bool = False) -> Method:
        """With `other_weights`, its files need not have been made for this model's."""
        if self.calibration:
            check_identity(*self.calibration, pipe.model, other_weights)
        entry = self.entry
        target = _target(pipe)
        own_options = {key: value for key, value in self.options.items() if key in entry.options}
        options = self._defaults(target) | own_options
        if other_weights and "other_weights" in entry.options:
            options["other_weights"] = True
        for option in sorted({*entry.knobs, *entry.required} - set(options)):
            entry.refuse_without(option)
        built = entry.build(**entry.arguments(options, target))
        if isinstance(built, Verifier):
            return as_method(self._wrapped(built, target), refresh=self._refresh(pipe, other_weights))
        return as_method(None, built)

    def _defaults(self, target: Target) -> Values:
        return {option: value for option, value in self.entry.defaults(target).items() if value is not None}

    def _wrapped(self, verifier: Verifier, target: Target) -> Verifier:
        """Apply `chunk_wise`, `share` and `budget`, which every verifier takes."""
        budget = self.options.get("budget")
        if not self.is_chunk_wise:
            if "share" in self.options:
                raise ValueError("share is a chunk-wise rule; got chunk_wise=no")
            if self.shares:
                return FixedBudget(verifier, self.shares)
            return verifier if budget is None else target.budgeted(verifier, budget)
        if budget is not None:
            raise ValueError("a budget chooses single tokens, so it does not go with chunk_wise; calibrate a threshold")
        return ChunkWise(verifier, self.options.get("share"))

    def _refresh(self, pipe: Pipeline, other_weights: bool) -> KVRefresh | None:
        if "refresh" not in self.options:
            return None
        shipped = None if self.options["refresh"].lower() == FIRST_LAYER else pipe.refresh_maps
        return KVRefresh(self.files.get("refresh", shipped), other_weights=other_weights)


DEFAULT_POLICY = Policy(catalogue.DEFAULT_ENTRY.name)


def source_file(code: Any) -> str:
    """Of the module that defines a function, a class or an object's class; empty if it has no file."""
    return getattr(inspect.getmodule(code), "__file__", None) or ""


def _is_refresh_word(option: str, value: str) -> bool:
    return option == "refresh" and str(value).lower() in (FIRST_LAYER, BEST_REFRESH)


def _entry(name: str) -> Entry:
    return _class_entry(name) if ":" in name else find_entry(name)


def _target(pipe: Pipeline) -> Target:
    def load_model(name: str) -> Generator:
        return _load_beside(pipe, name, content_digest(name))

    return Target(pipe.model, pipe.schedule.steps, pipe.preset, pipe.head, load_model)


@lru_cache(1)  # calibration builds a method anew for each trial
def _load_beside(pipe: Pipeline, name: str, digest: str) -> Generator:
    return Pipeline.from_pretrained(name, device=pipe.model.device, dtype=pipe.model.dtype).model


@cache
def _class_entry(name: str) -> Entry:
    """Of a user's own verifier or method, named module:Class. Its options are the arguments of its constructor."""
    rule = f"a verifier or method must be one of {', '.join(sorted(CATALOGUE))}, or a module:Class"
    try:
        found = find_function(name)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{rule}; got {name} ({error})") from None
    if not (inspect.isclass(found) and issubclass(found, Verifier | Method)) or inspect.isabstract(found):
        raise ValueError(f"{name} must be a subclass of Verifier or Method that defines its abstract methods")
    parameters = inspect.signature(found).parameters.values()
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return Entry(
        name,
        found,
        options={one.name: PARSERS.get(_type_name(one), _literal) for one in named},
        required=tuple(one.name for one in named if one.default is one.empty),
        is_verifier=issubclass(found, Verifier),
    )


def _type_name(parameter: inspect.Parameter) -> str:
    if parameter.annotation is parameter.empty:
        return "bool" if isinstance(parameter.default, bool) else ""
    return getattr(parameter.annotation, "__name__", str(parameter.annotation))


def _literal(text: str) -> Any:
    """A number or another Python literal; any other text stays text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
