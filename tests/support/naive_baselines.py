"""The baselines, written from their formulas on the naive float64 network: one video, and a window that keeps all."""

import math

import numpy as np
import torch

from support.naive_sampler import FOUR_STEPS, Network


def rel(a, b, dims):
    return (a - b).abs().mean(dims, keepdim=True) / b.abs().mean(dims, keepdim=True)


def sample(model, prompt, noise, chunk, letters, rule, scene=None, **options):
    """Return latents and depths for noise [4, C, F, H, W]. `rule` makes each chunk's function that takes a step."""
    network, cache, memory, latents, depths = Network(model), {}, {}, [], []
    network.scene = scene
    for number, fresh in enumerate(noise.double().cpu().split(chunk, 2)):
        own, seen = range(number * chunk, (number + 1) * chunk), {f: f for f in range((number + 1) * chunk)}
        step, draft, count = rule(number, memory, **options), 0, torch.zeros(chunk, *(n // 2 for n in noise.shape[-2:]))
        for k, (letter, (timestep, sigma, _)) in enumerate(zip(letters if number else "FFFF", FOUR_STEPS, strict=True)):
            x = (1 - sigma) * draft + sigma * fresh[k]

            def run(active=None, x=x, timestep=timestep, own=own, seen=seen, **hooks):
                mask = None if active is None else torch.as_tensor(active).expand(count.shape)  # noqa: B023
                return network.flow(x, timestep, prompt.double().cpu(), cache, own, seen, mask, **hooks)

            flow, computed = step(k, letter, run)
            draft, count = x - sigma * flow, count + computed
        network.flow(draft, 0.0, prompt.double().cpu(), cache, own, seen)
        latents.append(draft)
        depths.append(count.long())
    return torch.cat(latents, 1), torch.cat(depths)


def accumulating(number, memory, threshold, polynomial, dims):
    """TeaCache means over dims (0, 1, 2, 3), FlowCache over (1, 2, 3), and MotionCache over (3,) with its weights."""
    state, before = {"r": 0, "total": 0}, memory.get("g")

    def step(k, letter, run):
        seen = {}
        run(False if k else None, last=lambda h, m, g: seen.update(m=m) or g)
        due = torch.tensor(True)
        if letter != "F":
            weights = 1
            if dims == (3,):
                g = memory["g"]
                weights = rel(g, torch.cat([before[-1:], g[:-1]]), 3)
                weights = weights / weights.mean((1, 2), keepdim=True)
            state["total"] += weights * torch.from_numpy(
                np.polyval(polynomial, rel(seen["m"], state["m"], dims).numpy())
            )
            due = state["total"] >= threshold
        due = due.expand(*seen["m"].shape[:3], 1)
        state["m"], state["total"] = seen["m"], (state["total"] * ~due).double()

        def last(h, m, g):
            state["r"] = torch.where(due, g - h, state["r"])
            memory["g"] = h + state["r"]
            return memory["g"]

        return run(due[..., 0], last=last), due[..., 0]

    return step


def taylor(number, memory, interval):
    gap, full = math.floor((number + 2) * interval) - math.floor((number + 1) * interval), []

    def step(k, letter, run):
        if letter == "F" or k - full[-1][0] >= gap:
            full.append((k, outputs := []))
            return run(branch=lambda i, y: outputs.append(y) or y), 1
        (last, ys), (earlier, olds) = full[-1], full[-2] if len(full) > 1 else (-1, full[-1][1])
        return run(False, branch=lambda i, y: ys[i] + (k - last) * (ys[i] - olds[i]) / (last - earlier)), 0

    return step


def velocity(number, memory):
    def step(k, letter, run):
        memory["flow"] = run() if letter == "F" else memory["flow"]
        return memory["flow"], letter == "F"

    return step
