"""The caller's KV cache, a dict per layer. Its indices say where the video stands, while specforce holds the keys."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

OURS = "specforce"  # the entry that specforce adds to the first layer's dict in each of the caller's caches
END = "global_end_index"
FILLED = "local_end_index"
Layers = list[dict[str, Any]]


class Position(NamedTuple):
    """The indices of the caller's cache, in frames."""

    end: int  # the length of the video so far
    filled: int  # how much of the cache is filled
    pinned: range | None  # the part of the cache that holds a shot's first frames, in LongLive 2.0


class Placeholder(Tensor):
    """Stands in for a layer's keys or values, and takes no memory. Callers' scripts may read its shape and zero it."""

    ALLOWED = ("__get__", "__hash__", "__len__", "size", "dim", "numel", "element_size", "is_floating_point")
    alive: ClassVar["WeakValueDictionary[int, Placeholder]"] = WeakValueDictionary()
    is_zeroed = False

    @classmethod
    def like(cls, x: Tensor) -> "Placeholder":
        placeholder = torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape).as_subclass(cls)
        cls.alive[id(placeholder)] = placeholder
        return placeholder

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", str(function))
        if name not in cls.ALLOWED:
            raise RuntimeError(
                f"an accelerated generator keeps the keys and values itself, so its kv_cache cannot be read, saved or "
                f"written; got {name}. To start a new video, set {END} to 0"
            )
        return super().__torch_function__(function, types, args, kwargs)

    def zero_(self) -> "Placeholder":
        self.is_zeroed = True
        return self

    def __deepcopy__(self, memo: object) -> "Placeholder":
        return self.like(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({list(self.shape)})"


def read_position(layers: Layers, frame_tokens: int) -> Position:
    cache = layers[0]
    end = int(cache[END])
    filled = int(cache.get(FILLED, end))
    pinned = None
    if "pinned_start" in cache:
        first = int(cache["pinned_start"]) // frame_tokens
        count = int(cache["pinned_len"]) // frame_tokens
        pinned = range(first, first + count) if first >= 0 and count else None
    return Position(end // frame_tokens, filled // frame_tokens, pinned)


def write_position(layers: Layers, position: Position, frame_tokens: int) -> None:
    frames = {END: position.end, FILLED: position.filled}
    if position.pinned is not None:
        frames["pinned_start"] = position.pinned.start
    for cache in layers:
        for name, count in frames.items():
            if isinstance(cache.get(name), Tensor):
                cache[name].fill_(count * frame_tokens)
            else:  # as in Krea's code
                cache[name] = count * frame_tokens


def keys_and_values(layers: Layers) -> list[Any]:
    return [cache[name] for cache in layers for name in ("k", "v")]


def free_tensors(layers: Layers) -> None:
    """Replace the caller's keys and values with placeholders, so that the cache is not held twice."""
    for cache in layers:
        for name in ("k", "v"):
            cache[name] = Placeholder.like(cache[name])


def give_tensors_back(layers: Layers, text_layers: Layers) -> None:
    """Make served caches usable by the original generator again. Raise unless the KV cache has been emptied."""
    if isinstance(layers[0]["k"], Placeholder):
        if int(layers[0][END]):
            raise RuntimeError(
                f"restore was called in the middle of a video, whose keys are gone. To start a new one, set {END} to 0"
            )
        layers[0].pop(OURS, None)
        for cache in layers:
            for name in ("k", "v"):
                cache[name] = torch.zeros(cache[name].shape, dtype=cache[name].dtype, device=cache[name].device)
    if text_layers[0].pop(OURS, None) is not None:
        text_layers[0]["is_init"] = False
