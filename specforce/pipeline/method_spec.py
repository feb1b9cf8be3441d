"""Method specs: verifiers and methods as text, NAME[:VALUE,OPTION=VALUE,...], for command lines and recipes."""

import ast
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..methods.catalogue import CATALOGUE, Entry, Parsers, Target, Values, boolean, find_entry, find_function, shares
from ..methods.recipe import FIRST_LAYER, PLANS, Recipe, invalid, named_files, named_refresh, wrapped
from ..sampling.generate import as_method
from ..sampling.sampler import Method
from ..utils.files import content_digest, file_digest
from ..verifiers import Verifier

if TYPE_CHECKING:
    from .pipeline import Pipeline

NO_REFRESH = "no"
FORMS: dict[object, str] = {float: "NUMBER", int: "INTEGER", boolean: "yes|no", shares: "SHARE/SHARE/..."}
PARSERS: Parsers = {"bool": boolean, "int": int, "float": float, "str": str}  # by a constructor's annotation


@dataclass(frozen=True)
class MethodSpec:
    """A verifier or method by name, with the options that a user or a recipe gave it.

    Note that the option `budget=` takes mean steps. The flag `--budget` takes shares of tokens, and sets `keep=`.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    recipe: Recipe | None = None  # the recipe that the spec comes from, if any

    @classmethod
    def parse(cls, text: "str | MethodSpec") -> "MethodSpec":
        """Parse NAME[:VALUE,OPTION=VALUE,...], where NAME may be a module:Class.

        A `MethodSpec` is returned as it is.
        """
        if isinstance(text, MethodSpec):
            return text
        name, _, rest = text.partition(":")
        named_class = re.fullmatch(r"([A-Za-z_][\w.]*:[A-Za-z_]\w*)(?:[:,](.*))?", text.strip())
        if named_class and name.strip().lower().replace("_", "-") not in CATALOGUE:
            name, rest = named_class.groups("")
        parts = [part.partition("=") for part in rest.split(",") if part.strip()]
        return cls.checked(name, [(key, value) if equals else (None, key) for key, equals, value in parts])

    @classmethod
    def checked(cls, name: str, entries: list[tuple[str | None, Any]]) -> "MethodSpec":
        """Build a spec from (option, value) pairs, parsing each value. An option of None means the method's first."""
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

    @classmethod
    def of(cls, recipe: Recipe, given: "MethodSpec | None" = None) -> "MethodSpec":
        """Return a recipe's spec. A `given` spec replaces it or, with the same name, changes its thresholds."""
        try:
            own = replace(cls.checked(recipe.name, list(recipe.settings.items())), recipe=recipe)
            if any(isinstance(value, float) and math.isnan(value) for value in own.options.values()):
                raise ValueError("its options must be numbers; got NaN")
            if own.is_open:
                raise ValueError(f"its options must set {' and '.join(own.entry.knobs)}")
        except ValueError as error:
            raise invalid(recipe.path, error) from None
        if given and (given.name != own.name or own.has_budget):
            has_refresh = "refresh" in own.options and given.is_verifier and given.name != "oracle"
            return given.updated(**{"refresh": own.options["refresh"]} | given.options) if has_refresh else given
        options = given.options if given else {}
        for option in set(own.entry.code_options) & own.options.keys() - options.keys():
            cure = f"give --method {own.name}:{option}=... too"
            raise ValueError(f"{recipe.path} names a {option}, and a file may not run code: {cure}")
        return own.updated(**options)

    def on(self, pipe: "Pipeline") -> "MethodSpec":
        """Resolve the spec "default" to what it means on `pipe`: the recipe's spec, or the preset's calibrated
        thresholds.
        """
        if self.name != DEFAULT_SPEC.name:
            return self
        if pipe.recipe and pipe.follows_recipe and not self.has_budget:
            # The recipe was checked on loading.
            return replace(MethodSpec.of(pipe.recipe), recipe=None).updated(**self.options)
        return replace(self, name=TRAINING_FREE.name) if pipe.verifier is pipe.preset.verifier else self

    def __str__(self) -> str:
        return self.text("")

    def text(self, numbers: str = ".4g") -> str:
        """Return the spec as text, with floats in the format `numbers`."""

        def shown(value: Any) -> str:
            if isinstance(value, bool):
                return "yes" if value else "no"
            if isinstance(value, list):
                return "/".join(map(shown, value))
            return format(value, numbers if isinstance(value, float) else "")

        options = ",".join(f"{key}={shown(value)}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    @property
    def files(self) -> dict[str, Path]:
        return named_files(self.options)

    @property
    def is_chunk_wise(self) -> bool:
        return self.options.get("chunk_wise", "share" in self.options)

    @property
    def has_budget(self) -> bool:
        return self.is_verifier and any(plan in self.options for plan in PLANS)

    @property
    def inputs(self) -> list[str]:
        """Everything besides `files` that may name an input: the other options' text, and the source files of named
        code.
        """
        texts = {name: value for name, value in self.options.items() if isinstance(value, str)}
        code = [texts[name] for name in self.entry.code_options if re.search("[.:]", texts.get(name, ""))]
        code += [self.name] if ":" in self.name else []
        others = [text for name, text in texts.items() if name not in ("path", "refresh")]
        return [*others, *(source_file(find_function(name)) for name in code)]

    @property
    def key(self) -> str:
        """The spec's key in a journal. It changes with the content of any file that the spec names."""
        return " ".join([str(self), *map(file_digest, self.files.values()), *content_digest(*self.inputs).split()])

    def updated(self, **options: Any) -> "MethodSpec":
        return replace(self, options=self.options | options)

    def without(self, *names: str) -> "MethodSpec":
        return replace(self, options={name: value for name, value in self.options.items() if name not in names})

    def with_refresh(self, refresh: str) -> "MethodSpec":
        if refresh.lower() == NO_REFRESH:
            return self.without("refresh")
        if not self.is_verifier:
            raise ValueError(f"--refresh needs a verifier; got {self.name}")
        spec = self.updated(refresh=refresh)
        if "refresh" in spec.files and not spec.files["refresh"].is_file():
            raise FileNotFoundError(f"--refresh must name a file, or {FIRST_LAYER}; got {refresh}")
        return spec

    def with_budget(self, mean_steps: float | None, keep: Sequence[float] | None) -> "MethodSpec":
        if not self.is_verifier or self.is_chunk_wise:
            cure = f"for {self}, use `specforce calibrate`"
            raise ValueError(f"--mean-steps and --budget need a token-wise verifier; {cure}")
        if (self.has_budget and not self.recipe) or None not in (keep, mean_steps):
            raise ValueError("give one budget: --mean-steps or --budget")
        free = self.without(*PLANS)
        return free.updated(keep=list(keep)) if keep else free.updated(mean_steps=mean_steps)

    @property
    def entry(self) -> Entry:
        return _entry(self.name)

    @property
    def is_verifier(self) -> bool:
        return self.entry.is_verifier

    @property
    def is_open(self) -> bool:
        """Whether the spec's cost is still to be calibrated: it has knobs, and neither they nor a budget are set."""
        knobs = self.entry.knobs
        return bool(knobs) and not self.has_budget and not any(knob in self.options for knob in knobs)

    @property
    def clean_pass(self) -> bool:
        return self.options.get("clean_pass", True)

    def turned(self, pipe: "Pipeline", amount: float) -> "MethodSpec":
        """Return the spec with its knobs set.

        A larger `amount` saves more steps; 0 is the preset's value or a first guess.
        """
        entry = self.entry
        if entry.turn is not None:
            knobs = entry.turn(amount)
        else:
            defaults = self._defaults(pipe.target)
            knobs = {knob: defaults[knob] * math.exp(amount) for knob in entry.knobs}
        return self.updated(**{knob: float(f"{value:.5g}") for knob, value in knobs.items()})

    def method(self, pipe: "Pipeline", other_weights: bool = False) -> Method:
        """Build the method for `pipe`. With `other_weights`, its files may have been made for other weights."""
        return as_method(**self.keywords(pipe.target, other_weights))

    def keywords(self, target: Target, other_weights: bool = False) -> dict[str, Any]:
        """Build the spec as keywords of `generate`: a `verifier` and its `refresh`, or else a `method`."""
        if self.recipe:
            self.recipe.check(target.model, other_weights, target.later_steps)
        entry = self.entry
        own_options = {key: value for key, value in self.options.items() if key in entry.options}
        options = self._defaults(target) | own_options
        if other_weights and "other_weights" in entry.options:
            options["other_weights"] = True
        for option in sorted({*entry.knobs, *entry.required} - set(options)):
            entry.refuse_without(option)
        built = entry.build(**entry.arguments(options, target))
        if isinstance(built, Verifier):
            refresh = named_refresh(self.options.get("refresh"), target.refresh_maps, other_weights)
            return {"verifier": wrapped(built, self.options, target.later_steps or target.steps), "refresh": refresh}
        return {"verifier": None, "method": built}

    def _defaults(self, target: Target) -> Values:
        return {option: value for option, value in self.entry.defaults(target).items() if value is not None}


DEFAULT_SPEC = MethodSpec("default")
TRAINING_FREE = MethodSpec("training-free")


def context_names(given: str | Sequence[str] | None) -> list[str]:
    """Return the context policies' names from `--context`, leaving out "none"."""
    return [name for name in ([given] if isinstance(given, str) else given or ()) if name.lower() != "none"]


def source_file(code: Any) -> str:
    """Return the file of the module that defines a function, a class or an object's class; "" if it has none."""
    return getattr(inspect.getmodule(code), "__file__", None) or ""


def _entry(name: str) -> Entry:
    return _class_entry(name) if ":" in name else find_entry(name)


@cache
def _class_entry(name: str) -> Entry:
    """Return the catalogue entry for a user's module:Class. Its options are the arguments of its constructor."""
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
    """Parse a number or another Python literal. Any other text stays text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
