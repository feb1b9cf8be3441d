"""Glancing training of a drafter on the target's own outputs."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..ops.checks import check_int
from ..utils.memory import check_fits
from ..utils.progress import tracked
from .drafter import Drafter, Source

Pair = tuple[Sequence[int], Sequence[int]]  # a source's tokens, and the target's output from its start to its end token


def glance(wrong: Tensor, inside: Tensor, share: float) -> Tensor:
    """Choose the masks to reveal: in each sequence, a random `floor(share * wrong ones)` of those `inside`."""
    order = torch.rand(inside.shape, device=inside.device).masked_fill(~inside, 2).argsort(1).argsort(1)
    return order < (share * (wrong & inside).sum(1, keepdim=True)).floor()


def glancing_loss(drafter: Drafter, source: Source, outputs: Tensor, share: float) -> Tensor:
    """Return the glancing loss at a random prefix of each of `outputs` [B, T], which has -1 after each one's end."""
    lengths = 1 + (torch.rand(len(outputs), device=outputs.device) * ((outputs >= 0).sum(1) - 1)).long()
    positions = lengths[:, None] + torch.arange(drafter.k, device=outputs.device)
    wanted = F.pad(outputs, (0, drafter.k), value=-1).gather(1, positions)
    inside = torch.isin(wanted, drafter.vocabulary)
    prefix = outputs[:, : int(lengths.max())].clamp_min(0)
    classes = torch.searchsorted(drafter.vocabulary, wanted)
    mask_states = partial(drafter, drafter.encode(source), source.mask, prefix, lengths)
    with torch.no_grad():
        guesses = drafter.logits(mask_states()[inside]).argmax(1)
        wrong = inside.masked_scatter(inside, guesses != classes[inside])
    revealed = glance(wrong, inside, share)
    scored = inside & ~revealed
    logits = drafter.logits(mask_states(shown=wanted.where(revealed, -1))[scored]).float()
    return F.cross_entropy(logits, classes[scored], label_smoothing=0.1, reduction="sum") / scored.sum().clamp_min(1)


def train_drafter(
    drafter: Drafter,
    target: Any,
    pairs: Sequence[Pair],
    *,
    updates: int,
    batch: int = 64,
    rate: float = 5e-4,
    bfloat16: bool = False,
    seed: int = 0,
) -> list[float]:
    """Train in place, and return each update's loss. The rate warms up for a thirtieth, then falls linearly.

    A drafter without its own encoder has every source encoded once, and kept in bfloat16 on the device.
    """
    if not pairs or any(len(source) < 1 or len(output) < 2 for source, output in pairs):
        raise ValueError("pairs must each be a source's tokens and an output's, which has its start token and one more")
    device = drafter.masks.device
    rng = random.Random(seed)
    losses = []
    ordered = sorted(pairs, key=lambda pair: len(pair[0]))  # neighbours make a batch, which then has little padding
    stretch = 16 * check_int("batch", batch, 1)  # the neighbours that a batch is drawn from
    encoded = [] if drafter.encoder else _encoded(target, [source for source, _ in ordered], bfloat16, device)
    optimiser = torch.optim.Adam(drafter.train().parameters(), rate, betas=(0.9, 0.98), fused=True)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        for update in tracked(range(check_int("updates", updates, 1)), updates, "training", "update"):
            first = rng.randrange(1 - stretch, len(ordered))
            chosen = rng.choices(range(max(first, 0), min(first + stretch, len(ordered))), k=batch)
            ids, outputs = (_padded([ordered[i][side] for i in chosen], device) for side in (0, 1))
            mask = ids >= 0
            ids = ids.clamp_min(0)
            with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
                states = ids if drafter.encoder else pad_sequence([encoded[i] for i in chosen], True)
                loss = glancing_loss(drafter, Source(ids, mask, states), outputs, 0.5 - 0.2 * update / updates)
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1)
            optimiser.param_groups[0]["lr"] = rate * min(30 * (update + 1) / updates, 1 - update / updates)
            optimiser.step()
            losses.append(loss.item())
    drafter.eval()
    return losses


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, -1).to(device)


@torch.no_grad()
def _encoded(target: Any, sources: list[Sequence[int]], bfloat16: bool, device: torch.device) -> list[Tensor]:
    size = 2 * sum(map(len, sources)) * target.get_encoder().config.hidden_size
    check_fits(size, device, "the encoder's output for all pairs", "train on fewer at a time")
    states = []
    starts = range(0, len(sources), 64)
    for start in tracked(starts, len(starts), "encoding", "batch"):
        ids = _padded(sources[start : start + 64], device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            rows = target.get_encoder()(input_ids=ids.clamp_min(0), attention_mask=ids >= 0)[0]
        states += rows[ids >= 0].bfloat16().split((ids >= 0).sum(1).tolist())
    return states
