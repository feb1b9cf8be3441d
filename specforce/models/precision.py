"""Converting a network's linear layers to FP8."""

import warnings
from typing import Any

from torch import nn

from ..ops.checks import MAX_WIDTH
from ..ops.linear import Fp8Linear, tensor_core_problem

PRECISIONS = ("native", "fp8")
# The layers that run on every row of every pass. The prompt's keys are computed only once, so they are not quantised.
FP8_LAYERS = ("qkv", "out", "text_q", "text_out", "ffn_in", "ffn_out")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(PRECISIONS)}; got {precision!r}")


def precision_of(model: nn.Module) -> str:
    return "fp8" if any(isinstance(module, Fp8Linear) for module in model.modules()) else "native"


def with_precision(model: Any, precision: str) -> Any:
    """Convert a native model to `precision` in place, one layer at a time, and return it."""
    check_precision(precision)
    if precision == "native":
        return model
    if model.config.ffn_dim > MAX_WIDTH:
        raise ValueError(f"precision='fp8' takes an FFN at most {MAX_WIDTH} wide; got {model.config.ffn_dim}")
    for block in model.blocks:
        for name in FP8_LAYERS:
            if hasattr(block, name):
                setattr(block, name, Fp8Linear(getattr(block, name)))
    if model.device.type == "cuda" and (problem := tensor_core_problem(model.blocks[0].ffn_in.weight, model.dtype)):
        warnings.warn(f"precision='fp8' is emulated, and slow, without FP8 tensor cores: {problem}", stacklevel=3)
    return model
