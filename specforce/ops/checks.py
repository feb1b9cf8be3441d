"""Argument checks. They read shapes, dtypes and addresses, never values on the device. An argument of None passes."""

import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

Dtypes = tuple[torch.dtype, ...]
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
FLOAT32 = (torch.float32,)
BOOL = (torch.bool,)
MAX_WIDTH = 16384  # a row-wise kernel keeps a whole row in registers


class Arguments:
    """A checker for the tensors of one call, which must share a device and the sizes that their patterns name."""

    def __init__(self, pattern: str = "", dtypes: Dtypes | None = None, /, **tensors: Tensor | None) -> None:
        self.sizes: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self.add(pattern, dtypes, **tensors)

    def add(self, pattern: str, dtypes: Dtypes | None = None, /, **tensors: Tensor | None) -> None:
        """Check tensors against a shape pattern and `dtypes`, which default to the dtype of the call's first tensor."""
        check_shape(self.sizes, pattern, **tensors)
        self.tensors.update({name: x for name, x in tensors.items() if x is not None})
        first = {name: self.tensors[name] for name in list(self.tensors)[:1]}
        check_same("device", **{**first, **tensors})
        if dtypes is None:
            check_same("dtype", **{**first, **tensors})
        else:
            check_dtype(dtypes, **tensors)

    def number(self, name: str, value: Any, dtypes: Dtypes = (*FLOATS, torch.float64)) -> tuple[Any, Tensor | None]:
        """Check a number, or a tensor of 1 or B values. Return `(number, None)`, or `(0, tensor [B])`."""
        first = next(iter(self.tensors.values()))
        if isinstance(value, float) and torch.compiler.is_compiling():  # as an argument, each value would compile anew
            value = first.new_ones((), dtype=torch.float32) * value
        if not isinstance(value, Tensor):
            return value, None
        if value.ndim == 0 and value.is_cpu and not first.is_cpu:
            return value.item(), None
        value = value.expand(self.sizes["B"]) if value.shape in ((), (1,)) else value
        self.add("B", dtypes, **{name: value})
        return 0, (value.float() if value.is_floating_point() else value).contiguous()

    def number_for_each(self, name: str, value: Any, axis: str) -> tuple[Any, Tensor | None]:
        """Check a value as `number` does, but also allow [B or 1, axis]. A tensor comes back as float32 [B, axis]."""
        shape = self.sizes["B"], self.sizes[axis]
        if isinstance(value, Tensor) and value.ndim == 2:
            self.add(f"{broadcast_axes(value, 'B')} {axis}", (*FLOATS, torch.float64), **{name: value})
            return 0, value.float().expand(shape)
        value, values = self.number(name, value)
        return value, None if values is None else values[:, None].expand(shape)

    def writes(self, *names: str) -> None:
        """Check that the named tensors, which are written in place, overlap neither themselves nor other arguments."""
        for name in [name for name in names if name in self.tensors]:
            x = self.tensors[name]
            if may_overlap_itself(x):
                rule = "must not be expanded or overlap itself"
                raise ValueError(f"{name} is written in place, so it {rule}; got strides {x.stride()}")
            if not torch.compiler.is_compiling():  # traced tensors have no addresses
                check_apart(name, x, {other: y for other, y in self.tensors.items() if other != name})


def broadcast_axes(x: Any, pattern: str) -> str:
    """Return the pattern of a tensor's first axes, with "1" for each along which it broadcasts."""
    shape = getattr(x, "shape", ())
    return " ".join(["1" if shape[i : i + 1] == (1,) else letter for i, letter in enumerate(pattern.split())])


def check_shape(sizes: dict[str, int], pattern: str, **tensors: Tensor | None) -> None:
    """Match tensors against a pattern such as "B N H D". Letters that `sizes` lacks are learnt and added to it."""
    letters = pattern.split()
    sizes.update({letter: int(letter) for letter in letters if letter.isdigit()})
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor [{', '.join(letters)}]; got {type(tensor).__name__}")
        found = list(zip(letters, tensor.shape, strict=False))
        if tensor.ndim != len(letters) or any([sizes.get(letter, size) != size for letter, size in found]):
            expected = ", ".join([f"{x}={sizes[x]}" if x in sizes and not x.isdigit() else x for x in letters])
            raise ValueError(f"{name} must be [{expected}]; got {list(tensor.shape)}")
        for letter, size in found:
            sizes[letter] = size


def check_dtype(allowed: Dtypes, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in allowed:
            raise ValueError(f"{name} must be {' or '.join([str(dtype) for dtype in allowed])}; got {tensor.dtype}")


def check_same(attribute: str, **tensors: Tensor | None) -> None:
    """Require one dtype or device of all tensors, and name the odd one out."""
    given = [(name, getattr(tensor, attribute)) for name, tensor in tensors.items() if tensor is not None]
    values = [value for _, value in given]
    if any([value != values[0] for value in values]):
        usual = max(values, key=values.count)
        others = ", ".join([name for name, value in given if value == usual])
        name, odd = next((name, value) for name, value in given if value != usual)
        raise ValueError(f"{name} must have the {attribute} of {others}, {usual}; got {odd}")


def may_overlap_itself(x: Tensor) -> bool:
    """Return whether two elements of x may share an address. False for any slice or permutation of a dense tensor.

    In those, each stride is longer than the span of all shorter ones.
    """
    if x.is_contiguous():
        return False
    axes = [(step, size) for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return any([step * size <= sum([s * (n - 1) for s, n in axes if s <= step]) for step, size in axes])


def check_apart(name: str, written: Tensor, others: dict[str, Tensor]) -> None:
    """Raise if `written` shares a byte with any of `others`. Views of one buffer that only interleave pass."""
    if written.is_meta or is_fake(written) or not written.numel():
        return
    import numpy as np  # `shares_memory` decides that exactly

    for other, tensor in others.items():
        if tensor.numel() and np.shares_memory(_addresses(written), _addresses(tensor)):
            raise ValueError(f"{name} must share no memory with {other}; got views that overlap")


def _addresses(x: Tensor) -> Any:
    """Return an array interface at the tensor's addresses. Those may be on a GPU, so it must never be read."""
    size = x.element_size()
    layout = {"shape": tuple(x.shape), "strides": tuple(size * step for step in x.stride()), "typestr": f"|V{size}"}
    return SimpleNamespace(__array_interface__={**layout, "data": (x.data_ptr(), True), "version": 3})


def check_groups(name: str, keys: Tensor, heads: int) -> None:
    if keys.shape[2] != heads and not (0 < keys.shape[2] < heads and heads % keys.shape[2] == 0):
        raise ValueError(f"{name} must have a number of heads that divides q's, H={heads}; got {list(keys.shape)}")


def check_width(name: str, width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"{name} must have rows of 1 to {MAX_WIDTH} values; got {width}")


def check_type(name: str, value: object, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}; got {value if isinstance(value, type) else type(value).__name__}")


def check_int(name: str, value: Any, least: int | None = None) -> int:
    """Return `value` as an int of at least `least`. NumPy's integers pass, but neither a bool nor a float does."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return operator.index(value)
