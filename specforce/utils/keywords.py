"""Showing the keywords behind a function's `**options` in `help()` and in editors."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def shows_keywords(
    options: type, defaults: Mapping[str, Any], without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Replace `**options` in a function's signature with the keys of a TypedDict. Calls are not affected.

    defaults:  the defaults of those keywords. Any other shows None
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        for name, annotation in options.__annotations__.items():
            if name not in without:
                default = defaults.get(name)
                keyword = inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
                )
                parameters.append(keyword)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate
