"""The kernels' cases: seeded inputs, a float64 reference, a tolerance, and the work that the result needs."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops
from . import references
from .work import Maker, Shape, attention_work, chunk_work, row_work

ACTIVE_PERCENTS = (0, 1, 3, 11, 25, 50, 100)  # 0 is a single row; 11 is 515 rows of the 1.3B chunk
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}  # of the error's norm over the result's
WRITTEN = {  # by the ops that return nothing, or not all that they write
    "kv_refresh": ("k_cache", "v_cache", "saved"),
    "kv_write": ("k_cache", "v_cache"),
    "qk_rope_kv_write": ("k_cache", "v_cache"),
    "prope_kv_write": ("k_cache", "v_cache"),
    "project_heads": ("x",),
    "draft_update": ("x", "draft"),
}
PLAIN_PYTORCH = ("gather_rows", "scatter_rows", "rope_angles")
SHAPES = {  # the first is 480x832 under LongLive's full window
    "wan-1.3b": Shape((3, 30, 52), 18720, 12, 128, torch.bfloat16, (8, 26, 256000)),
    "small": Shape((3, 6, 10), 1440, 3, 64, torch.bfloat16, (2, 5, 3000)),
}


@dataclass(frozen=True)
class Case:
    """One call of one op.

    id:           stable across releases: "op/shape/percent active", or with a form, "op.form/shape/percent active"
    op:           its name in `specforce.ops`
    flops, bytes: the useful work: matmuls of active rows with live keys, and one pass over what must be moved
    tolerance:    for `check`
    form:         empty for the op's usual call; else what differs from that, such as "gqa"
    """

    id: str
    op: str
    flops: int
    bytes: int
    tolerance: float
    _dtype: torch.dtype
    _make: Callable[[Maker], dict[str, Any]]
    form: str = ""

    @property
    def backends(self) -> tuple[str, ...]:
        """Those that the op has, whether or not they run on this machine."""
        if self.op in PLAIN_PYTORCH:
            return ("torch",)
        if self.form:
            return ("torch", "triton")
        return ("torch", "triton", *{"commit": ["cuda"], "active_attention": ["cudnn"]}.get(self.op, []))

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        """Fresh keyword arguments for the op."""
        return self._make(Maker(zlib.crc32(self.id.encode()), device, self._dtype))

    def run(self, inputs: dict[str, Any], backend: str = "auto") -> tuple[Tensor, ...]:
        """Call the op: what it returns, then what it wrote in place."""
        if backend not in ("auto", *self.backends):
            raise ValueError(f"backend must be auto or one of {self.backends} for {self.op}; got {backend!r}")
        options = {} if self.op in PLAIN_PYTORCH else {"backend": backend}
        return self.outputs(inputs, getattr(ops, self.op)(**inputs, **options))

    def outputs(self, inputs: dict[str, Any], returned: Tensor | Sequence[Tensor] | None) -> tuple[Tensor, ...]:
        """The same for another implementation, from what it returned."""
        written = tuple(inputs[name] for name in WRITTEN.get(self.op, ()))
        if isinstance(returned, Tensor):
            return (returned, *written)
        return (*(returned or ()), *written)

    def reference(self, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        """What `run` should give, in float64. Call it first, as `run` may write to its inputs."""
        return getattr(references, self.op)(**inputs)

    def check(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        """The largest relative error. Raises AssertionError if it passes the tolerance; integers must be equal."""
        errors = [relative_error(got, want) for got, want in zip(outputs, expected, strict=True)]
        if not all(error <= self.tolerance for error in errors):
            raise AssertionError(f"{self.id}: relative errors {errors}, above the tolerance of {self.tolerance}")
        return max(errors)


def relative_error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    return float((got.double() - want).norm() / want.norm().clamp_min(1e-30))


def kernel_cases(shape: str = "wan-1.3b") -> list[Case]:
    """Every op's cases, from one row to all of a chunk's, at the shape "wan-1.3b" or "small"."""
    if shape not in SHAPES:
        raise ValueError(f"shape must be one of {', '.join(SHAPES)}; got {shape!r}")
    return cases_of(shape, SHAPES[shape])


def cases_of(shape: str, sizes: Shape) -> list[Case]:
    cases = []
    for percent in ACTIVE_PERCENTS:
        rows = max(1, math.ceil(math.prod(sizes.chunk) * percent / 100))
        works = [*row_work(sizes, rows), *attention_work(sizes, rows, with_forms=percent in (11, 100))]
        for name, make, moved, flops in [*works, *(chunk_work(sizes) if percent == 100 else ())]:
            op, _, form = name.partition(".")
            tolerance = TOLERANCES[
                torch.float32 if op.startswith(("draft", "smooth", "commit", "rope")) else sizes.dtype
            ]
            cases.append(Case(f"{name}/{shape}/{percent}", op, flops, moved, tolerance, sizes.dtype, make, form))
    return sorted(cases, key=lambda case: (case.op, case.form))
