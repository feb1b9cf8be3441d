"""Write reference.md from the public names' signatures and docstrings. A test fails if that page is out of date."""

import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).with_name("reference.md")
MODULES = (
    "", "ops", "verifiers", "context", "methods", "models", "pipeline", "integrations", "world", "specdec", "bench",
    "bench.rollouts", "jobs", "evaluation", "learning", "tuner", "cli",
)  # fmt: skip
LONGEST_DEFAULT = 60  # characters, beyond which a default is shown as "..."
INTRODUCTION = """# Signatures and docstrings

`python docs/make_reference.py` generates this page from the source, so edit the docstrings and not the page.
[The API overview](api.md) says which name serves which purpose.
"""


def page() -> str:
    parts = [INTRODUCTION]
    described = []
    for suffix in MODULES:
        module = importlib.import_module(f"specforce.{suffix}".rstrip("."))
        parts.append(f"## `{module.__name__}`\n")
        for name in sorted(module.__all__, key=str.lower):
            thing = getattr(module, name)
            if not isinstance(thing, ModuleType) and thing not in described:
                described.append(thing)
                entries = "\n\n".join(_entries(name, thing))
                parts.append(f"### `{name}`\n\n```text\n{entries}\n```\n")
    return "\n".join(parts)


def _entries(name: str, thing: Any) -> Iterator[str]:
    """Yield the entry of a function or a class, and then those of the class's own documented members."""
    yield _entry(name, thing)
    if inspect.isclass(thing):
        for member in vars(thing):
            value = inspect.getattr_static(thing, member)
            is_code = inspect.isfunction(value) or isinstance(value, property | classmethod)
            if is_code and (member == "__call__" or not member.startswith("_")) and getattr(thing, member).__doc__:
                yield _entry(f"{name}.{member}", getattr(thing, member))


def _entry(name: str, thing: Any) -> str:
    is_protocol = getattr(thing, "_is_protocol", False)
    heading = name if isinstance(thing, property) or is_protocol else f"{name}({_parameters(thing)})"
    docstring = inspect.cleandoc(thing.__doc__ or "")
    if docstring.startswith(f"{name}("):  # what Python writes for a dataclass without one
        docstring = ""
    lines = textwrap.fill(heading, 120, subsequent_indent=8 * " "), textwrap.indent(docstring, 4 * " ")
    return "\n".join(lines).rstrip()


def _parameters(thing: Any) -> str:
    """Return a signature's parameters, without their annotations."""
    parameters = []
    for parameter in inspect.signature(thing).parameters.values():
        text = repr(parameter.default)
        is_unreadable = len(text) > LONGEST_DEFAULT or "<" in text
        if is_unreadable and parameter.default is not parameter.empty:
            parameter = parameter.replace(default=...)
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters))[1:-1].replace("Ellipsis", "...")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
