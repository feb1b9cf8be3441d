"""The limits on a model's config."""

import math
from dataclasses import fields
from typing import Any

from ..ops.checks import check_int

MAX_LAYERS = 1024


def check_sizes(config: Any, widest: int) -> None:
    """Raise unless every number in a config, which is a dataclass, is positive and within the limits."""
    for field in fields(config):
        value = getattr(config, field.name)
        if field.type is int:
            check_int(field.name, value, 1)
        elif field.type is float and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise ValueError(f"{field.name} must be a positive number; got {value!r}")
    for name, most in (("dim", widest), ("num_layers", MAX_LAYERS)):
        if getattr(config, name) > most:
            raise ValueError(f"{name} must be at most {most}; got {getattr(config, name)}")
