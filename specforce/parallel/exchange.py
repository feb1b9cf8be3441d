"""The collectives of a shared stream, on tensors that differ in length, and the check that ranks have one task."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..utils.description import describe, differences


def deal(segments: Sequence[int], ranks: int) -> list[list[int]]:
    """How many of each segment's rows each rank takes. Ranks differ by at most one, in a segment and in all.

    The last segment's odd rows go to the first ranks, so a rank with no row of a whole chunk never gets one later.
    """
    shares = []
    first = 0
    for rows in reversed(segments):
        shares.append([rows // ranks + ((rank - first) % ranks < rows % ranks) for rank in range(ranks)])
        first += rows
    return shares[::-1]


def rows_to_heads(x: Tensor, shares: list[int], group: Any) -> Tensor:
    """From this rank's rows [n, parts, H, D] to all rows of its heads, [N, parts, H / ranks, D]."""
    ranks = len(shares)
    rows, parts, heads, width = x.shape
    sent = x.view(rows, parts, ranks, heads // ranks, width).permute(2, 0, 1, 3, 4).flatten(0, 1).contiguous()
    received = x.new_empty((sum(shares), *sent.shape[1:]))
    dist.all_to_all_single(received, sent, shares, [rows] * ranks, group)
    return received


def heads_to_rows(x: Tensor, shares: list[int], group: Any) -> Tensor:
    """The way back: from [N, width / ranks] to this rank's rows [n, width]."""
    ranks = len(shares)
    rows = shares[group.rank()]
    received = x.new_empty((ranks * rows, x.shape[1]))
    dist.all_to_all_single(received, x.contiguous(), [rows] * ranks, shares, group)
    return received.view(ranks, rows, x.shape[1]).transpose(0, 1).flatten(1)


def all_rows(x: Tensor, shares: list[int], group: Any) -> Tensor:
    """Every rank's rows [n, width], one after another."""
    padded = F.pad(x, (0, 0, 0, max(shares) - len(x)))
    parts = [torch.empty_like(padded) for _ in shares]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[:rows] for part, rows in zip(parts, shares, strict=True)])


def all_values(value: Any, group: Any, device: torch.device) -> list[Any]:
    """Every rank's value. It travels as JSON, where torch's own way would unpickle what another machine sent."""
    data = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=device)
    lengths = all_rows(torch.tensor([[len(data)]], device=device), [1] * group.size(), group).flatten().tolist()
    texts = all_rows(data[:, None], lengths, group).flatten().cpu().split(lengths)
    return [json.loads(text.numpy().tobytes()) for text in texts]


# How far two cards may round one row of a tensor apart, relative to its length. Another word moves its row by far more.
PROMPT_TOLERANCE = 0.1  # after a text encoder's many layers in 16 bits
TOLERANCE = 0.01
RULE = "all ranks must ask for the same work"


def check_same(settings: dict[str, Any], group: Any, device: torch.device) -> None:
    """Tensors may differ by rounding. All else must be equal."""
    description = describe("", settings)
    tensors = {name: value for name, value in sorted(description.items()) if isinstance(value, Tensor)}
    shapes = {name: f"a tensor {list(tensor.shape)}" for name, tensor in tensors.items()}
    first, *others = all_values(description | shapes, group, device)
    for rank, other in enumerate(others, 1):
        if found := differences(first, other, "{} ({} and {})"):
            raise ValueError(f"{RULE}; ranks 0 and {rank} differ in {found}")

    far = [name for name, tensor in tensors.items() if not _is_near_first(name, tensor.to(device), group)]
    for rank, names in enumerate(all_values(far, group, device)):
        if names:
            raise ValueError(f"{RULE}; ranks 0 and {rank} differ in the values of {names[0]}")


def _is_near_first(name: str, tensor: Tensor, group: Any) -> bool:
    own = torch.atleast_2d(tensor.detach()).float().nan_to_num(0, 0, 0)
    first = own.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, group=group, group_src=0)
    if not tensor.is_floating_point():
        return torch.equal(own, first)
    lengths = first.norm(dim=-1)
    tolerance = PROMPT_TOLERANCE if name.startswith("the prompt") else TOLERANCE
    return bool(((own - first).norm(dim=-1) <= tolerance * lengths.maximum(lengths.mean())).all())
