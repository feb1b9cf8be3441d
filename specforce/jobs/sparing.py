"""A guard that keeps the commands' Python functions from overwriting a file that they or their pipeline read."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from ..utils.files import check_spared
from ..utils.inputs import refusing, watching_reads

Command = TypeVar("Command", bound=Callable[..., Any])


def spares_inputs(*patterns: str) -> Callable[[Command], Command]:
    """Decorate a function that takes `pipe` and `output`, so that it refuses to overwrite its inputs.

    If `output` is a folder, `patterns` match the files that the function writes there.
    """

    def decorate(function: Command) -> Command:
        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            output = Path(call.arguments["output"] or "")
            outputs = [file for pattern in patterns for file in output.glob(pattern)] if output.is_dir() else [output]
            check_spared(call.arguments["pipe"].sources, outputs)
            with watching_reads(refusing(outputs)):
                return function(*args, **kwargs)

        return cast(Command, guarded)

    return decorate
