"""Context policies, which shorten what each head reads, for `context=`.

They change the result, and several intersect.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..engine import Config, ContextPolicy, View, Window, frame_ages, reads
from .forcing_kv import ForcingKV
from .heads import classify_heads, read_heads, write_heads
from .recent import Recent
from .short_clean_pass import ShortCleanPass

__all__ = ["ForcingKV", "Recent", "ShortCleanPass", "classify_heads", "read_heads", "write_heads"]

NAMES: dict[str, Any] = {"short-clean": ShortCleanPass, "recent": Recent, "forcing-kv": ForcingKV}


def parse(text: str) -> ContextPolicy:
    """Return the context policy for a command's text, such as "recent:1,3"."""
    name, _, rest = text.partition(":")
    kind: Any = NAMES.get(name.strip().lower().replace("_", "-"))
    if kind is ForcingKV:
        return ForcingKV(rest or None)
    numbers = rest.replace(" ", "").split(",") if rest else []
    allowed_counts = {ShortCleanPass: (0, 1), Recent: (2,)}.get(kind, ())
    if len(numbers) not in allowed_counts or not all(map(str.isdecimal, numbers)):
        raise ValueError(f"a context must be short-clean[:N], recent:SINK,N or forcing-kv[:FILE]; got {text!r}")
    return kind(*map(int, numbers))


def mean_frames(context: Sequence[ContextPolicy], config: Config, window: Window, start: int, clean: bool) -> float:
    """Return the mean frames of keys that a head reads in a pass on the chunk at frame `start`, over all layers."""
    policies = [policy for policy in context if clean or not policy.clean_only]
    for policy in context:
        window = policy.window(window)
    chunk = range(start, start + window.chunk)
    live = window.live(chunk.stop)
    if not policies:
        return live
    ages = torch.tensor([frame_ages(window, live, chunk, 0)])
    view = View(config, window, ages, clean, layer=0)
    choices = {policy: policy.choose(view) for policy in policies if policy.choosing_layer is not None}
    return float(reads(policies, view, choices).double().mean()) * live
