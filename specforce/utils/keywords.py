"""Refusing a mistyped keyword, by name and before anything is fetched or encoded."""

import difflib
from collections.abc import Collection, Iterable


def check_keywords(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(known)}"
            raise TypeError(f"{what} has no keyword {name!r}; {hint}")
