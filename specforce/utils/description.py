"""A run as a flat table of named values, which journals and ranks compare to tell whether work is the same."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

Description = dict[str, Any]  # by dotted name: text, or a tensor
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
MAX_DEPTH = 8  # of objects within objects
MAX_NAMED = 3  # differences in one message
_digests: WeakKeyDictionary[Any, tuple[list[Any], dict[Any, str]]] = WeakKeyDictionary()


def describe(name: str, value: Any, depth: int = MAX_DEPTH) -> Description:
    """Flatten a value into a `Description`.

    An object counts as its class and its public attributes, or as what its method `described` returns.
    """
    if isinstance(value, Tensor):
        return {name: value}
    if value is None or isinstance(value, str | Number):
        return {name: str(value)}
    if isinstance(value, nn.Module):
        return {name: weights_digest(value)}
    if inspect.isroutine(value) or inspect.isclass(value):
        return {name: value.__qualname__}
    if inspect.ismodule(value):
        return {name: value.__name__}
    if hasattr(value, "__array_interface__"):  # NumPy's arrays
        return {name: hashlib.sha256(value.tobytes()).hexdigest()[:16]}
    description = {} if isinstance(value, Mapping | list | tuple) else {name: type(value).__qualname__}
    if depth:
        for key, part in _parts(value).items():
            description |= describe(f"{name}.{key}".lstrip("."), part, depth - 1)
    return description


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "described"):
        return value.described()
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    names = [field.name for field in fields(value)] if is_dataclass(value) else getattr(value, "__dict__", ())
    # Machines keep one file in different places. What was loaded from it is among the other attributes.
    return {name: getattr(value, name, None) for name in names if not name.startswith("_") and name != "path"}


def differences(one: Description, other: Description, pattern: str) -> str:
    """Describe the first few differences, each as `pattern` with its name and two values; empty if there is none."""
    names = [name for name in one | other if one.get(name) != other.get(name)]
    shown = [pattern.format(name, str(one.get(name))[:80], str(other.get(name))[:80]) for name in names]
    return "; ".join(shown[:MAX_NAMED])


def weights_digest(model: Any) -> str:
    """Hash every bit of every weight. The result depends on the dtype."""
    return _digest(model, _bits, list(model.parameters()))


def signs_digest(model: Any) -> str:
    """Hash the sign of every weight, which rounding to another dtype keeps. FP8's scales are left out."""
    scales = {id(getattr(layer, "weight_scale", None)) for layer in model.modules()}
    return _digest(model, _signs, [weight for weight in model.parameters() if id(weight) not in scales])


def sample_digest(tensors: Mapping[str, Tensor]) -> str:
    """Hash the signs of the first values of each named tensor. That is quick, and the same in any dtype."""
    digest = hashlib.blake2b(digest_size=8)
    for _, x in sorted(tensors.items()):
        if not x.is_meta:
            digest.update(x.detach().flatten()[:4096].signbit().cpu().numpy().tobytes())
    return digest.hexdigest()


def weights_version(model: Any) -> list[tuple[int, ...]]:
    """Return a value that changes when a weight is replaced, moved or written to. Nothing is read from the device."""
    return [(id(x), x.data_ptr(), 0 if x.is_inference() else x._version) for x in model.parameters()]


def _plain(weight: Tensor) -> Tensor:
    return (weight if type(weight) is nn.Parameter else weight.dequantize()).detach().flatten()


def _bits(weight: Tensor) -> Any:
    return weight.cpu().contiguous().view(torch.uint8).numpy()


def _signs(weight: Tensor) -> Any:
    import numpy as np  # late, as the ops must import without it

    return np.packbits(weight.float().signbit().cpu().numpy())


def _digest(model: Any, content: Callable[[Tensor], Any], weights: list[Tensor]) -> str:
    """Hash the `content` of these weights. The result is cached until one of the model's weights changes.

    A write through `.data` or in inference mode leaves no version behind, so each weight's bits are summed as well.
    """
    sums = [x.view(INTEGERS[x.element_size()]).sum() for x in map(_plain, model.parameters())]
    state = [weights_version(model), *torch.stack(sums).tolist()]
    if model not in _digests or _digests[model][0] != state:
        _digests[model] = state, {}
    known = _digests[model][1]
    if content not in known:
        digest = hashlib.sha256()
        for weight in weights:
            digest.update(content(_plain(weight)))
        known[content] = digest.hexdigest()[:16]
    return known[content]
