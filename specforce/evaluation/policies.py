"""Verifiers and methods as text, NAME[:VALUE,OPTION=VALUE,...], for command lines and calibration files."""

import inspect
import math
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ..generation import as_method
from ..method import Method
from ..methods.catalogue import CATALOGUE, Entry, Target, Values, boolean, find_entry
from ..methods.verifier_entries import DEFAULT_ENTRY
from ..models.base import Generator
from ..pipeline import Pipeline, demo
from ..refresh.kv_refresh import KVRefresh
from ..utils.files import file_digest
from ..verifiers import ChunkWise, Verifier
from .user_classes import class_entry

FIRST_LAYER = "first-layer"
BEST_REFRESH = "yes"  # the maps that ship with the model, or else the first layer
FORMS: dict[object, str] = {float: "NUMBER", int: "INTEGER", boolean: "yes|no"}


@dataclass(frozen=True)
class Policy:
    """A catalogue entry's name, with the options that a user or a calibration gave it."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Policy":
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
    def key(self) -> str:
        """For a journal: it changes with the content of a file that the policy names."""
        files = list(self.files.values())
        if ":" in self.name:
            files.append(Path(inspect.getfile(self.entry.build)))
        return " ".join([str(self), *map(file_digest, files)])

    def updated(self, **options: Any) -> "Policy":
        return replace(self, options=self.options | options)

    @property
    def entry(self) -> Entry:
        return _entry(self.name)

    @property
    def is_verifier(self) -> bool:
        return self.entry.is_verifier

    @property
    def is_open(self) -> bool:
        """Whether its cost is still to be chosen: it has knobs, and neither they nor a budget are set."""
        if self.is_verifier and "budget" in self.options:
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

    def method(self, pipe: Pipeline) -> Method:
        entry = self.entry
        target = _target(pipe)
        own_options = {key: value for key, value in self.options.items() if key in entry.options}
        options = self._defaults(target) | own_options
        for option in sorted({*entry.knobs, *entry.required} - set(options)):
            entry.refuse_without(option)
        built = entry.build(**entry.arguments(options, target))
        if isinstance(built, Verifier):
            return as_method(self._wrapped(built, target), refresh=self._refresh(pipe))
        return as_method(None, built)

    def _defaults(self, target: Target) -> Values:
        return {option: value for option, value in self.entry.defaults(target).items() if value is not None}

    def _wrapped(self, verifier: Verifier, target: Target) -> Verifier:
        """Apply `chunk_wise`, `share` and `budget`, which every verifier takes."""
        budget = self.options.get("budget")
        if not self.is_chunk_wise:
            if "share" in self.options:
                raise ValueError("share is a chunk-wise rule; got chunk_wise=no")
            return verifier if budget is None else target.budgeted(verifier, budget)
        if budget is not None:
            raise ValueError("a budget chooses single tokens, so it does not go with chunk_wise; calibrate a threshold")
        return ChunkWise(verifier, self.options.get("share"))

    def _refresh(self, pipe: Pipeline) -> KVRefresh | None:
        if "refresh" not in self.options:
            return None
        if "refresh" in self.files:
            return KVRefresh(self.files["refresh"])
        return KVRefresh(None if self.options["refresh"].lower() == FIRST_LAYER else pipe.refresh_maps)


DEFAULT_POLICY = Policy(DEFAULT_ENTRY.name)


def _is_refresh_word(option: str, value: str) -> bool:
    return option == "refresh" and str(value).lower() in (FIRST_LAYER, BEST_REFRESH)


def _entry(name: str) -> Entry:
    return class_entry(name) if ":" in name else find_entry(name)


def _target(pipe: Pipeline) -> Target:
    preset = pipe.preset
    return Target(
        model=pipe.model,
        steps=pipe.schedule.steps,
        verifier=preset.verifier,
        epsilon=preset.epsilon,
        head=pipe.head,
        head_ratio=preset.head_ratio,
        polynomial=preset.polynomial,
        drafter=preset.drafter,
        reward=f"{demo.__name__}:sprite_match" if preset.folder else None,
        load_model=partial(_load_beside, pipe),
    )


@lru_cache(1)  # calibration builds a method anew for each trial
def _load_beside(pipe: Pipeline, name: str) -> Generator:
    return Pipeline.from_pretrained(name, device=pipe.model.device, dtype=pipe.model.dtype).model
