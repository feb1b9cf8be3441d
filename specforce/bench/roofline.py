"""Projecting a clip's time from its counted work and a GPU's stated rates."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from .flops import PassWork, chunk_passes
from .runs import Run


class Card(NamedTuple):
    """Dense rates. docs/benchmarking.md gives their sources."""

    name: str  # as torch reports it
    tflops: float  # bfloat16 and float16
    eight_bit_tflops: float | None  # FP8; None if it has no such tensor cores
    terabytes_a_second: float


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 989, 1979, 3.35),
    "h200": Card("NVIDIA H200", 989, 1979, 4.8),
    "b200": Card("NVIDIA B200", 2250, 4500, 8.0),
    "a100": Card("NVIDIA A100-SXM4-80GB", 312, None, 2.039),
}
DEFAULT_CARD = "h100"


class Roofline(NamedTuple):
    card: Card
    is_fp8: bool
    is_int8: bool
    ranks: int = 1  # cards, which share the work at no cost

    def projected(self, run: Run) -> tuple[Run, dict[str, float]]:
        """The run as if it had been timed once; and a chunk's work and times in the last span that it has."""
        config = run.model.config
        passes = chunk_passes(config, run.window, run.depths, run.context)
        chunks = [[self._cost(config, work) for work in chunk] for chunk in passes]
        limit = replace(run)
        limit.steps = [[{f"step {n}": [cost["ms"] / 1e3] for n, cost in enumerate(chunk, 1)} for chunk in chunks]]
        limit.repeats = [[sum(cost["ms"] for cost in chunk) / 1e3 for chunk in chunks]]
        *_, span = run.spans.values()
        total: Any = sum((cost for chunk in chunks[span] for cost in chunk), Counter())
        return limit, {name: figure / len(chunks[span]) for name, figure in total.items()}

    def _cost(self, config: Any, work: PassWork) -> Any:
        """Each part is bound by its arithmetic or by its memory, and parts do not overlap."""
        card = self.card
        dim = config.dim
        row = 2 * 20 * dim  # three residual norms move 12 widths, RoPE with the cache write 6, and the text norm 2
        if self.is_fp8:  # three more quantisations; the norms write bytes
            row += 3 * (getattr(config, "ffn_dim", 4 * dim) + 2 * dim) - 3 * dim
        if self.is_int8:
            row -= 2 * dim
        sizes = work.weights * (2 - self.is_fp8), work.cached * (2 - self.is_int8), work.layer_rows * row  # in bytes
        weights, cache, rows = (size / (1e9 * card.terabytes_a_second) for size in sizes)

        def arithmetic(flops: int, has_8_bits: bool) -> float:
            return flops / (1e9 * ((has_8_bits and card.eight_bit_tflops) or card.tflops))

        parts = {
            "attention_ms": max(arithmetic(work.attention_flops, self.is_int8), cache) / self.ranks,
            "linear_layers_ms": max(arithmetic(work.linear_flops, self.is_fp8), weights) / self.ranks,
            "other_ms": (arithmetic(work.other_flops, False) + rows) / self.ranks,
        }
        return Counter({"tflop": work.flops / 1e12, "gb": sum(sizes) / 1e9, **parts, "ms": sum(parts.values())})
