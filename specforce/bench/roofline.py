"""The speed that no kernel can pass, from counted work and a card's stated rates. It is a projection."""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from ..engine.generator import Config
from ..engine.window import Window
from .figures import Times
from .flops import PassWork, chunk_passes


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
HOPPER_CARDS = ("h100", "h200")
DEFAULT_CARD = "h100"


def card_problem(card: str, precision: str, attention: str) -> str | None:
    """Why the card has no rate for this arithmetic; None if it has."""
    if precision == "fp8" and CARDS[card].eight_bit_tflops is None:
        return f"the {card} has no FP8 tensor cores"
    if attention in ("hopper", "int8") and card not in HOPPER_CARDS:
        return f"the {attention} kernel needs a Hopper card; got {card}"
    return None


class Roofline(NamedTuple):
    config: Config
    window: Window
    card: str
    precision: str
    attention: str
    ranks: int = 1  # cards, which share the work at no cost

    def times(self, depths: Tensor) -> Times:
        """Of a clip with these depths, as if it had been timed once."""
        chunks = [list(map(self._seconds, passes)) for passes in chunk_passes(self.config, self.window, depths)]
        steps: list[Any] = [
            {f"step {n}": [sum(parts.values())] for n, parts in enumerate(chunk, 1)} for chunk in chunks
        ]
        return Times(self.window, depths, [[sum(sum(parts.values()) for parts in chunk) for chunk in chunks]], [steps])

    def beside(self, measured: Times) -> dict[str, Any]:
        """By span, the limit and the share of it that was measured."""
        limits, fps = (times.fps(times.seconds) for times in (self.times(measured.depths), measured))
        return {name: limit and {"fps": limit, "share": fps[name] / limit} for name, limit in limits.items()}

    def limits(self, times: Times) -> dict[str, Any]:
        """A projected clip's FPS by span, and a chunk's work and times in the last span that it has."""
        chunks = chunk_passes(self.config, self.window, times.depths)[times.last_span]
        passes = [work for chunk in chunks for work in chunk]
        parts = sum(map(self._seconds, passes), Counter())
        return {
            "mean_steps": times.mean_steps,
            "fps": times.fps(times.seconds),
            "chunk_tflop": sum(work.flops for work in passes) / len(chunks) / 1e12,
            "chunk_gb": sum(sum(self._bytes(work)) for work in passes) / len(chunks) / 1e9,
            "chunk_ms": {name: 1e3 * seconds / len(chunks) for name, seconds in parts.items()},
        }

    def _bytes(self, work: PassWork) -> tuple[int, int, int]:
        """Of the weights, of the KV cache, and of the rows that the row-wise kernels read and write."""
        is_fp8 = self.precision == "fp8"
        is_int8 = self.attention == "int8"
        dim = self.config.dim
        row = 2 * 20 * dim  # three residual norms move 12 widths, RoPE with the cache write 6, and the text norm 2
        if is_fp8:
            row += (
                3 * (getattr(self.config, "ffn_dim", 4 * dim) + 2 * dim) - 3 * dim
            )  # three more quantisations; the norms write bytes
        if is_int8:
            row -= 2 * dim
        return work.weights * (1 if is_fp8 else 2), work.cached * (1 if is_int8 else 2), work.layer_rows * row

    def _seconds(self, work: PassWork) -> Counter[str]:
        """Each part is bound by its arithmetic or by its memory, and parts do not overlap."""
        card = CARDS[self.card]
        weights, cache, rows = (size / (1e12 * card.terabytes_a_second) for size in self._bytes(work))

        def arithmetic(flops: int, has_8_bits: bool) -> float:
            return flops / (1e12 * ((has_8_bits and card.eight_bit_tflops) or card.tflops))

        parts: dict[str, Any] = {
            "attention": max(arithmetic(work.attention_flops, self.attention == "int8"), cache),
            "linear layers": max(arithmetic(work.linear_flops, self.precision == "fp8"), weights),
            "the rest": arithmetic(work.other_flops, False) + rows,
        }
        return Counter({name: seconds / self.ranks for name, seconds in parts.items()})
