"""The kernels' cases: seeded inputs, a float64 reference, a tolerance, and the work that the result needs."""

import difflib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...utils.checks import check_keywords
from ..attention import cudnn, hopper, int8
from ..attention.hopper import HEAD_DIMS
from ..attention.plain import KERNEL_HEADS
from ..backends import extension_problem, triton_problem
from ..checks import FLOATS, MAX_WIDTH, check_int
from . import references
from .works import F32, Maker, Shape, Work, works_at

INT8_TOLERANCE = 0.05  # against float64, where rounding alone costs 0.04

INT8_ATTENTION = ("int8_attention", "int8_cached_attention")
ACTIVE_PERCENTS = (0, 1, 3, 11, 25, 50, 100)  # 0 is a single row; 11 is 515 rows of the 1.3B chunk
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}  # of the error's norm over the result's
OWN_TOLERANCES = {  # of the ops whose results have the same precision in any dtype
    **dict.fromkeys(("draft_update", "draft_scores", "smooth_scores", "commit", "rope_angles"), TOLERANCES[F32]),
    **dict.fromkeys((*INT8_ATTENTION, "int8_write"), INT8_TOLERANCE),
    **dict.fromkeys(("quantise_rows", "residual_norm_fp8"), INT8_TOLERANCE),
    "scaled_linear": 1e-2,  # fast accumulation, and then bfloat16
}
VECTOR_SLACK = 3  # the multiple of the tolerance by which a single vector may be off
WRITTEN = {  # the inputs that each op writes to and does not return
    "kv_refresh": ("k_cache", "v_cache", "saved"),
    "kv_write": ("k_cache", "v_cache"),
    "qk_rope_kv_write": ("k_cache", "v_cache"),
    "merged_attention": ("k_cache", "v_cache"),
    "prope_kv_write": ("k_cache", "v_cache"),
    "project_heads": ("x",),
    "norm_silu": ("total",),
    "causal_norm_silu": ("total", "history"),
    "draft_update": ("x", "draft"),
    "int8_write": ("keys", "values"),
}
ALSO_WRITTEN = {  # further inputs that a case writes to: an `out` that it returns, and unchecked 8-bit statistics
    **dict.fromkeys(("active_attention.out", "masked_attention", "scatter_rows", "linear_gelu"), ("out",)),
    **dict.fromkeys(("norm_silu", "causal_norm_silu", "clamp_pixels"), ("out",)),
    "int8_write": ("scales", "extremes", "counts"),
}
ALIASES = {"list_key_blocks": "active_attention.ranges"}  # a kernel of the profile that runs within another's case
CHANGEABLE = ("chunk", "keys", "heads", "head_dim", "dtype", "ffn_dim", "batch")
MAX_TOKENS = 1 << 20  # in a case's whole batch
ON_HOPPER = ("active", "masked", "varlen", "segment", "merged")  # the attention ops, by their first word
PLAIN_PYTORCH = ("gather_rows", "scatter_rows", "rope_angles", "gemm", "conv2d", "conv3d", "frame_attention")
ON_CUBLAS = ("scaled_linear", "linear_gelu")  # with "auto"; "torch" is their reference implementation
SHAPES = {  # the first two are 480x832 under LongLive's full window
    "wan-1.3b": Shape((3, 30, 52), 18720, 12, 128, torch.bfloat16, (8, 26, 256000), (1, 1, 480, 832), 8960),
    "wan-14b": Shape((3, 30, 52), 18720, 40, 128, torch.bfloat16, (8, 26, 256000), (1, 1, 480, 832), 13824),
    "small": Shape((3, 6, 10), 1440, 3, 64, torch.bfloat16, (2, 5, 3000), (1, 2, 6, 10), 768),
}


@dataclass(frozen=True)
class Case:
    """One call of one op, with seeded inputs, a float64 reference and its useful work, for tests and benchmarks.

    id:           stable across releases: "op/shape/percent active", or with a form, "op.form/shape/percent active"
    op:           its name in `specforce.ops`
    flops, bytes: the useful work: matmuls of active rows with live keys, and one pass over what must be moved
    tolerance:    the largest relative error that `check` accepts
    form:         empty for the op's usual call; else what differs from that, such as "gqa"
    """

    id: str
    op: str
    flops: int
    bytes: int
    tolerance: float
    _shape: Shape
    _rows: int
    form: str = ""

    @property
    def name(self) -> str:
        """The op, with the form after a dot if it has one."""
        return self.id.partition("/")[0]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the case's activations."""
        return self._shape.dtype

    @property
    def has_8_bits(self) -> bool:
        """Whether the case's FLOPs run on 8-bit tensor cores."""
        return self.op in (*INT8_ATTENTION, "scaled_linear")

    @property
    def mutates(self) -> tuple[str, ...]:
        """The names of the inputs that `run` writes to."""
        return (*WRITTEN.get(self.op, ()), *ALSO_WRITTEN.get(self.name, ()))

    @property
    def backends(self) -> tuple[str, ...]:
        """The backends that the op has, whether or not they run on this machine."""
        if self.op in (*PLAIN_PYTORCH, *ON_CUBLAS):
            return ("torch",)
        is_half = self._shape.dtype != F32
        suits_hopper = self._shape.head_dim in HEAD_DIMS and self.form not in ("d72", "d256")
        offered = {
            "triton": suits_hopper or self.op not in INT8_ATTENTION,
            "cuda": self.op in ("commit", "commit_top_k"),
            "cudnn": is_half and self.op == "active_attention" and not self.form,
            "hopper": is_half and suits_hopper and self.op.startswith(ON_HOPPER),
        }
        return ("torch", *(name for name, has in offered.items() if has))

    def available(self, device: torch.device | str) -> tuple[str, ...]:
        """Return the backends that can run the case on this device."""
        return tuple(backend for backend in self.backends if self.problem(backend, device) is None)

    def problem(self, backend: str, device: torch.device | str) -> str | None:
        """Return why a backend cannot run the case on this device; None if it can."""
        device = torch.device(device)
        if backend not in self.backends:
            return f"its backends are {', '.join(self.backends)}"
        if backend == "triton":
            return int8.device_problem(device) if self.op in INT8_ATTENTION else triton_problem(device)
        if backend == "cudnn":
            rows = torch.empty((1, 128, 1, self._shape.head_dim), dtype=self.dtype, device=device)
            return cudnn.tuned_cudnn_problem(rows, rows, rows)
        if backend == "hopper":
            return hopper.device_problem(device)
        return extension_problem(device) if backend == "cuda" else None

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        """Return fresh keyword arguments for the op."""
        work = works_at(self._shape, self._rows, with_forms=True, with_chunk_ops=True)[self.name]
        return work.make(Maker(zlib.crc32(self.id.encode()), device, self.dtype))

    def reset(self, inputs: dict[str, Any]) -> None:
        """Restore the inputs that `run` has written to, in place, so that the case can run again."""
        for name in self.mutates:
            inputs[name].copy_(_first_values(self, inputs[name].device)[name])

    def run(self, inputs: dict[str, Any], backend: str = "auto") -> tuple[Tensor, ...]:
        """Call the op. Return its results, followed by the inputs that it wrote in place."""
        if backend not in ("auto", *self.backends):
            raise ValueError(f"backend must be auto or one of {self.backends} for {self.op}; got {backend!r}")
        options = {} if self.op in PLAIN_PYTORCH else {"backend": backend}
        return self.outputs(inputs, getattr(ops, self.op)(**inputs, **options))

    def outputs(self, inputs: dict[str, Any], returned: Tensor | Sequence[Tensor] | None) -> tuple[Tensor, ...]:
        """Arrange what another implementation `returned` and wrote to `inputs` in the order that `run` gives."""
        written = tuple(inputs[name] for name in WRITTEN.get(self.op, ()))
        if isinstance(returned, Tensor):
            return (returned, *written)
        return (*(returned or ()), *written)

    def reference(self, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
        """Return what `run` should give, in float64. Call this first, because `run` may write to its inputs."""
        return getattr(references, self.op)(**inputs)

    def check(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        """Return the largest relative error. Raise AssertionError above the tolerance, or if integers differ."""
        if len(outputs) != len(expected):
            raise AssertionError(f"{self.id}: {len(outputs)} outputs, where {len(expected)} are expected")
        errors = [worst_error(got, want) for got, want in zip(outputs, expected, strict=True)]
        if not all(error <= self.tolerance for error in errors):
            raise AssertionError(f"{self.id}: relative errors {errors}, above the tolerance of {self.tolerance}")
        return max(errors)


@lru_cache(maxsize=1)
def _first_values(case: Case, device: torch.device) -> dict[str, Tensor]:
    """Return what a case's mutated inputs begin as. A suite resets one case many times in a row."""
    inputs = case.inputs(device)
    return {name: inputs[name] for name in case.mutates}


def relative_error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    return float((got.double() - want).norm() / want.norm().clamp_min(1e-30))


def worst_error(got: Tensor, want: Tensor) -> float:
    """Return the relative error of the whole tensor, or of its worst vector along the last axis if that is larger.

    The second counts with VECTOR_SLACK. Without it, one wrong head or row would vanish in a large tensor.
    """
    whole = relative_error(got, want)
    if not 0 < whole < math.inf:
        return whole
    sizes = want.square().flatten(0, -2).mean(0).sqrt()
    sizes = sizes.clamp_min(sizes.median().clamp_min(1e-30))  # so that outlier channels do not hide the others
    errors, lengths = ((x / sizes).norm(dim=-1) for x in (got.double() - want, want))
    return max(whole, float((errors / lengths.clamp_min(lengths.median())).max()) / VECTOR_SLACK)


def kernel_cases(shape: str = "wan-1.3b", *, rows: int | None = None, **changes: Any) -> list[Case]:
    """Return every op's cases, from one active row to all of a chunk's.

    shape:    "wan-1.3b", "wan-14b" or "small"
    rows:     one count of active rows for each video, in place of that range. It may exceed a chunk's, as a merged
              pass does. The ops whose work does not depend on it are left out
    changes:  another `batch`, `heads`, `head_dim`, `ffn_dim`, `keys`, `chunk` (frames, rows and columns of tokens) or
              `dtype`. Those that differ enter the ids, as in "rms_norm/wan-1.3b,heads=40,dtype=float16/100"
    """
    if shape not in SHAPES:
        raise ValueError(f"shape must be one of {', '.join(SHAPES)}; got {shape!r}")
    check_keywords("kernel_cases", changes, CHANGEABLE)
    sizes = _checked(SHAPES[shape]._replace(**changes), rows, changes)
    texts = {"chunk": "x".join(map(str, sizes.chunk)), "dtype": str(sizes.dtype).removeprefix("torch.")}
    pairs = zip(Shape._fields, sizes, SHAPES[shape], strict=True)
    shape += "".join(f",{name}={texts.get(name, new)}" for name, new, old in pairs if new != old)
    tokens = math.prod(sizes.chunk)

    def case(work: Work, count: int, place: str) -> Case:
        op, _, form = work.name.partition(".")
        tolerance = OWN_TOLERANCES.get(op, TOLERANCES[sizes.dtype])
        return Case(f"{work.name}/{place}", op, work.flops, work.bytes, tolerance, sizes, count, form)

    cases = []
    if rows is None:
        for percent in ACTIVE_PERCENTS:
            count = max(1, math.ceil(tokens * percent / 100))
            works = works_at(sizes, count, with_forms=percent in (11, 100), with_chunk_ops=percent == 100)
            cases += [case(work, count, f"{shape}/{percent}") for work in works.values()]
    else:
        works = works_at(sizes, rows, with_forms=True, with_chunk_ops=False)
        cases += [case(work, rows, f"{shape},rows={rows}/{100 * rows // tokens}") for work in works.values()]
    return sorted(cases, key=lambda case: (case.op, case.form))


def find_case(cases: Sequence[Case], name: str) -> Case:
    """Return the case with the most rows among those of an op, or of a form such as "gemm.down"."""
    by_name = {case.name: case for case in cases}
    wanted = ALIASES.get(name, name)
    if wanted in by_name:
        return by_name[wanted]
    if any(case.name == wanted for case in kernel_cases("small")):
        raise ValueError(f"{name} has one size for a shape, so it takes no --rows")
    nearest = difflib.get_close_matches(name, by_name, 3)
    hint = f"did you mean {' or '.join(nearest)}?" if nearest else f"there are {', '.join(by_name)}"
    raise ValueError(f"no kernel case is named {name!r}; {hint}")


def _checked(sizes: Shape, rows: int | None, changes: dict[str, Any]) -> Shape:
    sizes = sizes._replace(chunk=tuple(check_int("each side of chunk", side, 1) for side in sizes.chunk))
    width = check_int("heads", sizes.heads, 1) * check_int("head_dim", sizes.head_dim)
    check_int("ffn_dim", sizes.ffn_dim, 1)
    if len(sizes.chunk) != 3 or math.prod(sizes.chunk) < 2 or check_int("keys", sizes.keys) < 2:
        raise ValueError(f"a case needs a chunk of three sides, two tokens and two keys; got {changes}")
    if sizes.head_dim not in KERNEL_HEADS or width > MAX_WIDTH or sizes.dtype not in FLOATS:
        raise ValueError(f"a case needs a head_dim of 8, 16 ... 256, rows of up to {MAX_WIDTH} floats; got {changes}")
    most_rows = max(math.prod(sizes.chunk), 1 if rows is None else check_int("rows", rows, 1))
    if check_int("batch", sizes.batch, 1) * most_rows > MAX_TOKENS:
        raise ValueError(f"batch times rows must be at most {MAX_TOKENS:,}; got {sizes.batch} times {most_rows}")
    return sizes
