"""Labels of a model's heads: finding the static ones, and Forcing-KV's files of them."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..engine import Config, ContextPolicy, Generator, View, Window
from ..sampling.generate import generate
from ..utils.files import read_json, write_json

STATIC_SHARE = 0.8
RECENT_FRAMES = 4  # of keys, the chunk's own among them
MAX_HEADS = 1 << 20  # in all layers


@dataclass(frozen=True)
class Heads:
    """A hashable mask [layers, heads] over a model's attention heads."""

    layers: tuple[tuple[bool, ...], ...]
    _copies: dict[torch.device, Tensor] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, heads: Any) -> "Heads | None":
        if heads is None or isinstance(heads, Heads):
            return heads
        mask = read_heads(heads) if isinstance(heads, str | os.PathLike) else torch.as_tensor(heads)
        if mask.dtype != torch.bool or mask.ndim != 2:
            raise ValueError(f"heads must be bool [layers, heads]; got {mask.dtype} {list(mask.shape)}")
        return cls(tuple(map(tuple, mask.tolist())))

    def __repr__(self) -> str:
        return repr(" ".join("".join("01"[head] for head in layer) for layer in self.layers))

    def check(self, config: Config, ranks: int) -> None:
        if (shape := [len(self.layers), len(self.layers[0])]) != [config.num_layers, config.num_heads]:
            raise ValueError(f"heads must be [{config.num_layers}, {config.num_heads}] for this model; got {shape}")
        if ranks > 1:
            raise ValueError("ranks cannot share a context policy that names heads; got a group")

    def on(self, device: torch.device) -> Tensor:
        """Return the mask on `device`, as bool [layers, 1, heads, 1, 1]."""
        if device not in self._copies:
            self._copies[device] = torch.tensor(self.layers, device=device)[:, None, :, None, None]
        return self._copies[device]


def with_first_frame(window: Window) -> Window:
    """Return the window with a sink of at least one frame, if frames ever leave it."""
    return window if window.sink or window.size in (None, window.chunk) else replace(window, sink=1)


def read_heads(path: str | os.PathLike[str]) -> Tensor:
    """Read which heads are static, as bool [layers, heads], from a file like Forcing-KV's `configs_head/*.json`."""
    path = Path(path).expanduser()
    content = read_json(path, dict | list)
    content = {"layers": content} if isinstance(content, list) else content
    try:
        first = content["layers"][0]
        layers = content.get("num_layers", len(content["layers"]))
        heads = content.get("num_heads", len(first["static_head"] + first["dynamic_head"]))
        if content.get("version", 1) != 1 or not 0 < layers * heads <= MAX_HEADS:
            raise ValueError("its version or its size is not supported")
        static = torch.zeros(layers, heads, dtype=torch.bool)
        if len({entry["layer_idx"] for entry in content["layers"]}) < len(content["layers"]):
            raise ValueError("it lists a layer twice")
        for entry in content["layers"]:
            if entry["layer_idx"] < 0 or sorted(entry["static_head"] + entry["dynamic_head"]) != list(range(heads)):
                raise ValueError(f"layer {entry['layer_idx']} must name each head once")
            static[entry["layer_idx"], entry["static_head"]] = True
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise ValueError(f"{path} is not a head file as Forcing-KV writes them: {error!r}") from None
    return static


def write_heads(path: str | os.PathLike[str], static: Tensor) -> None:
    """Write which heads are `static`, bool [layers, heads], to a JSON file in Forcing-KV's format."""
    layers = [
        {"layer_idx": i, "static_head": row.nonzero()[:, 0].tolist(), "dynamic_head": (~row).nonzero()[:, 0].tolist()}
        for i, row in enumerate(static)
    ]
    sizes = {"num_layers": len(static), "num_heads": static.shape[1]}
    write_json(Path(path).expanduser(), {"format": "specforce-heads", "version": 1, **sizes, "layers": layers})


def classify_heads(model: Generator, prompt_embeds: Tensor, **options: Any) -> Tensor:
    """Return which heads are static, as bool [layers, heads], from one rollout with `generate`'s keywords.

    A head is static if, in steps on a full cache, the last four frames of keys get at least 0.8 of the attention that
    it gives outside the sink. The first frame always counts as a sink, since `ForcingKV` keeps it.
    """
    probe = _Probe()
    options |= {"context": probe, "graphs": False, "verifier": None}
    generate(model, prompt_embeds, **options)
    if not probe.shares:
        raise ValueError(f"to classify heads, the cache must hold more than {RECENT_FRAMES} frames beside its sink")
    return torch.stack([torch.cat(shares).mean(0) for shares in probe.shares.values()]).cpu() >= STATIC_SHARE


class _Probe(ContextPolicy):
    """A context policy that shortens nothing, and measures each head's attention on the recent frames."""

    def __init__(self) -> None:
        self.shares: dict[int, list[Tensor]] = {}  # by layer, [B, heads] for each step

    def window(self, asked: Window) -> Window:
        return with_first_frame(asked)

    def looks_at(self, layer: int) -> bool:
        return True

    def reads(self, view: View) -> Tensor:
        ages = view.ages[0]
        chunk = view.window.chunk
        is_outside = view.places >= max(view.window.sink, 1)
        if not view.clean and int(ages.min()) == 1 - chunk and int(is_outside.sum()) > RECENT_FRAMES:
            recent = _log_mass(view, is_outside & (ages <= RECENT_FRAMES - chunk))
            self.shares.setdefault(view.layer, []).append((recent - _log_mass(view, is_outside)).exp().mean(2))
        return torch.ones_like(ages, dtype=torch.bool)[None, None, None, :, None]


def _log_mass(view: View, frames: Tensor) -> Tensor:
    """Return the log-sum-exp of each query's logits on these frames, [B, heads, N]."""
    assert view.q is not None
    keys, _ = view.cache.read(view.layer, view.cache.keys[0].shape[1])
    keys = keys.unflatten(1, (len(frames), -1))[:, frames].flatten(1, 2)
    return ops.active_attention(view.q.view(len(keys), -1, *keys.shape[2:]), keys, keys, return_lse=True)[1]
