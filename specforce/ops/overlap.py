"""Whether strided tensors share a byte. Views that only interleave, such as slices of one buffer, do not."""

from collections import Counter

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def may_overlap_itself(x: Tensor) -> bool:
    """False for every slice or permutation of a dense tensor, where each step passes all that shorter ones reach."""
    if x.is_contiguous():
        return False
    axes = [(step, size) for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    for step, size in axes:
        if step * size <= sum([other * (count - 1) for other, count in axes if other <= step]):
            return True
    return False


def check_apart(name: str, written: Tensor, others: dict[str, Tensor]) -> None:
    for other, tensor in others.items():
        if overlap(written, tensor):
            raise ValueError(f"{name} must share no memory with {other}; got views that overlap")


def overlap(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or is_fake(a) or not (a.numel() and b.numel() and _storages_meet(a, b)):
        return False
    # They share a byte if steps forward from a's first byte and steps back from b's last add up to the gap between.
    b_steps = _steps(b)
    gap = b.data_ptr() + _reach(list(b_steps.items())) - a.data_ptr()
    return _can_cover(gap, sorted((_steps(a) + b_steps).items(), reverse=True))


def _storages_meet(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()


def _steps(x: Tensor) -> Counter[int]:
    """How many steps of each length, in bytes, lead from the first byte to the last."""
    steps = Counter({1: x.element_size() - 1})
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if stride:
            steps[stride * x.element_size()] += size - 1
    return steps


def _reach(steps: list[tuple[int, int]]) -> int:
    return sum(length * count for length, count in steps)


def _can_cover(gap: int, steps: list[tuple[int, int]]) -> bool:
    """Whether some of the steps add up to `gap`. With the longest first, few counts of each are worth trying."""
    if not steps:
        return gap == 0
    (length, count), *shorter = steps
    fewest = max(0, -((_reach(shorter) - gap) // length))
    most = min(count, gap // length)
    return any(_can_cover(gap - taken * length, shorter) for taken in range(fewest, most + 1))
