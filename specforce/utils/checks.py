"""Errors that come early and name their cure: a mistyped keyword, and a package that only some features need."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from typing import Any

VIDEO = '".[video]" in a clone of specforce'


def check_keywords(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(known)}"
            raise TypeError(f"{what} has no keyword {name!r}; {hint}")


def need(module: str, install: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module} ({error}): pip install {install}") from None
