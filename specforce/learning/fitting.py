"""The loop of updates. A run that is killed and resumed ends with the weights of one that was not."""

import math
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ..utils.files import open_tensors, write_tensors
from ..utils.progress import tracked
from .training import Sample, Samples, load_sample

SAVE_EVERY = 30  # seconds


def fit(
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    loss: Callable[[Sample], Tensor],
    samples: Samples,
    updates: int,
    batch: int,
    checkpoint: Path,
) -> None:
    """Rates fall to zero over the last third. A batch is taken one sample at a time, so its size costs no memory."""
    rates = [group["lr"] for group in optimiser.param_groups]
    device = next(network.parameters()).device
    first = _restore(checkpoint, network, optimiser) if checkpoint.exists() else 0
    saved_at = time.monotonic()
    for update in tracked(range(first, updates), updates - first, "training", "update"):
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * min(1, 3 * (1 - update / updates))
        optimiser.zero_grad()
        for sample in random.Random(f"{checkpoint.name} {update}").choices(samples, k=batch):
            (loss(load_sample(*sample, device)) / batch).backward()
        if not math.isfinite(nn.utils.clip_grad_norm_(network.parameters(), 1)):
            raise FloatingPointError(f"the gradient is not finite at update {update + 1}; lower the learning rate")
        optimiser.step()
        if time.monotonic() - saved_at > SAVE_EVERY or update == updates - 1:
            _save(checkpoint, network, optimiser, updates=update + 1)
            saved_at = time.monotonic()


def _save(checkpoint: Path, network: nn.Module, optimiser: torch.optim.Optimizer, updates: int) -> None:
    tensors = dict(network.state_dict())
    for number, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{number}/{name}": x for name, x in state.items()}
    write_tensors(checkpoint, tensors, {"updates": updates})


def _restore(checkpoint: Path, network: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    file = open_tensors(checkpoint)
    state: dict[int, dict[str, Tensor]] = {}
    network.load_state_dict({name: file.get_tensor(name) for name in network.state_dict()})
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    for key in file.keys():  # noqa: SIM118 (not a dict)
        if "/" in key:
            number, name = key.split("/")
            x = file.get_tensor(key)
            like = torch.empty_like(weights[int(number)] if x.ndim else x)  # in the weight's memory layout
            state.setdefault(int(number), {})[name] = like.copy_(x)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return int(file.metadata()["updates"])
