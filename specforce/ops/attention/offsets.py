"""Integers that say where a video's rows and keys are. They are checked wherever that needs no read from a card."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..checks import check_int, check_type

Integers = Tensor | Sequence[int]


def on_host(values: Tensor | None) -> list[int] | None:
    return values.tolist() if values is not None and values.is_cpu else None


def as_tensor(
    name: str, values: Integers, device: torch.device, check: Callable[[list[int], int], None], limit: int
) -> Tensor:
    """A tensor comes back as it is. A list is checked against `limit`, and then copied to the device."""
    if isinstance(values, Tensor):
        return values
    check_type(name, values, (list, tuple, range), "a tensor or a list of integers")
    integers = [x if type(x) is int else check_int(f"each of {name}", x) for x in values]
    check(integers, limit)
    return torch.tensor(integers, dtype=torch.int64, device=device)


def check_cache_index(cache_index: list[int] | None, caches: int) -> None:
    for video, row in enumerate(cache_index or []):
        if not 0 <= row < caches:
            raise ValueError(f"cache_index must be in [0, C={caches}), the rows of k_cache; got {row} at {video}")


def check_offsets(offsets: list[int] | None, total: int) -> None:
    if not offsets:
        return
    if offsets[0] != 0 or offsets[-1] != total:
        raise ValueError(f"cu_seqlens_q must go from 0 to T={total}, the rows of q; got {offsets[0]} to {offsets[-1]}")
    for place in range(1, len(offsets)):
        if offsets[place] < offsets[place - 1]:
            raise ValueError(f"cu_seqlens_q must never fall; got {offsets[place]} after {offsets[place - 1]}")


def row_counts(cu_seqlens_q: Tensor, total: int) -> Tensor:
    """Each video's count of rows, on the device. Whatever the offsets hold, the counts add up to `total`."""
    offsets = cu_seqlens_q.clamp(0, total)
    offsets[:1].zero_()
    offsets[-1:].fill_(total)
    return offsets.cummax(0).values.diff()
