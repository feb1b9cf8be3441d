"""Speculative Forcing as plainly as it can be written: float64, every token in every pass, one video at a time.

It reads weights by their checkpoint names and shares no code with the engine. Its cache is a dict by frame, of keys
that are rotated anew in every pass; a committed token is computed, and its result thrown away.
"""

import torch
import torch.nn.functional as F

from specforce.ops.testing import references
from support import checkpoint_of, scipy_smooth

FOUR_STEPS = [(1000 * sigma, sigma, sigma) for sigma in (1, 15 / 16, 5 / 6, 5 / 8)]


class Network:
    def __init__(self, model):
        self.config, self.scene, self.recomputed_layers = model.config, None, 0
        self.weights = {name: tensor.double() for name, tensor in checkpoint_of(model).items()}

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def heads(self, name, part, x):
        x = self.linear(f"{name}.{part}", x)
        if part != "v":
            x = F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.norm_{part}.weight"], 1e-6)
        return x.unflatten(-1, (self.config.num_heads, -1))

    def attend(self, name, q, k, v):
        q, k, v = (x.flatten(0, -3) for x in (q, k, v))
        weights = (torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        return self.linear(f"{name}.o", torch.einsum("hqk,khd->qhd", weights, v).flatten(1))

    def rotate(self, x, frames):
        """x is [F, H, W, heads, D]."""
        positions = torch.cartesian_prod(torch.tensor(frames), torch.arange(x.shape[1]), torch.arange(x.shape[2]))
        turns = torch.complex(*references.rope_angles(positions, x.shape[-1])).view(*x.shape[:3], 1, -1)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)

    def flow(
        self, latents, timestep, prompt, cache, own, seen, active=None, branch=lambda i, y: y, last=lambda h, m, g: g
    ):
        """Write frames `own` to the cache where `active`, and attend to `seen`, which maps frames to positions.

        `branch` may replace each branch's output, and `last` the last block's, given the embedding and the indicator.
        """
        w, half = self.weights, self.config.freq_dim // 2
        angles = timestep * 10000 ** (-torch.arange(half).double() / half)
        e = self.linear("time_embedding.0", torch.cat([angles.cos(), angles.sin()]))
        e = self.linear("time_embedding.2", F.silu(e))
        e6 = self.linear("time_projection.1", F.silu(e)).view(6, -1)
        text = self.linear("text_embedding.0", F.pad(prompt, (0, 0, 0, self.config.text_len - len(prompt))))
        text = self.linear("text_embedding.2", F.gelu(text, approximate="tanh"))
        x = latents
        if self.scene:
            image, rays = (part[:, list(own)] for part in self.scene)
            x, p = torch.cat([x, image]), F.pixel_unshuffle(rays.transpose(0, 1), 2).permute(0, 2, 3, 1)
            p = self.linear("patch_embedding_wancamctrl", p)
            p = p + self.linear("c2ws_hidden_states_layer2", F.silu(self.linear("c2ws_hidden_states_layer1", p)))
        x = F.conv3d(x, w["patch_embedding.weight"], w["patch_embedding.bias"], (1, 2, 2)).permute(1, 2, 3, 0)

        def norm(x, *affine):
            return F.layer_norm(x, x.shape[-1:], *affine, eps=1e-6)

        for i in range(self.config.num_layers):
            block = f"blocks.{i}"
            shift1, scale1, gate1, shift2, scale2, gate2 = w[f"{block}.modulation"][0] + e6
            if i == 0:
                h, m = x, norm(x) * (1 + scale1) + shift1
            q, k, v = (self.heads(f"{block}.self_attn", part, norm(x) * (1 + scale1) + shift1) for part in "qkv")
            for j, frame in enumerate(own):
                new = torch.stack([k[j], v[j]])
                fresh = active is None or i < self.recomputed_layers
                cache[i, frame] = new if fresh else new.where(active[j, ..., None, None], cache[i, frame])
            k, v = torch.stack([cache[i, frame] for frame in seen], 1)
            q, k = self.rotate(q, [seen[frame] for frame in own]), self.rotate(k, list(seen.values()))
            x = x + gate1 * branch(3 * i, self.attend(f"{block}.self_attn", q, k, v).view_as(x))
            if self.scene:
                u = p + self.linear(
                    f"{block}.cam_injector_layer2", F.silu(self.linear(f"{block}.cam_injector_layer1", p))
                )
                x = (1 + self.linear(f"{block}.cam_scale_layer", u)) * x + self.linear(f"{block}.cam_shift_layer", u)

            name, y = f"{block}.cross_attn", norm(x, w[f"{block}.norm3.weight"], w[f"{block}.norm3.bias"])
            q, k, v = self.heads(name, "q", y), self.heads(name, "k", text), self.heads(name, "v", text)
            x = x + branch(3 * i + 1, self.attend(name, q, k, v).view_as(x))
            y = self.linear(f"{block}.ffn.0", norm(x) * (1 + scale2) + shift2)
            x = x + gate2 * branch(3 * i + 2, self.linear(f"{block}.ffn.2", F.gelu(y, approximate="tanh")))

        shift, scale = w["head.modulation"][0] + e
        patches = self.linear("head.head", norm(last(h, m, x)) * (1 + scale) + shift).unflatten(-1, (2, 2, -1))
        return torch.einsum("fhwrsc->cfhrws", patches).reshape(latents.shape)


def sample(model, prompts, noise, window, depths=None, initial=None, scene=None, **options):
    """Return the latents and depths of a batch. The arguments are those of `generate`."""
    network, videos = Network(model), []
    for b in range(noise.shape[1]):
        own = {f: p[b].double().cpu() for f, p in (prompts if isinstance(prompts, dict) else {0: prompts}).items()}
        network.scene = scene and [part[b % len(part)].double().cpu() for part in scene]
        prefix = noise[0, b, :, :0] if initial is None else initial[b]
        fixed = None if depths is None else depths[b].cpu()
        videos.append(_video(network, own, noise[:, b].double().cpu(), window, fixed, prefix.double().cpu(), **options))
    return tuple(torch.stack(parts).to(noise.device) for parts in zip(*videos, strict=True))


def _correct(cache, stale, own, active, latents, matrices):
    patches = [
        torch.einsum("cfhrws->fhwrsc", x.unflatten(2, (-1, 2)).unflatten(4, (-1, 2))).flatten(3) for x in latents
    ]
    for layer, matrix in enumerate(matrices, 1):
        for j, frame in enumerate(own):
            k, v = (x.flatten(2) for x in stale[layer, frame])
            inputs = torch.cat([k, v, patches[0][j], patches[1][j], torch.ones_like(k[..., :1])], 2)
            change = torch.stack((inputs @ matrix).chunk(2, 2)).view_as(stale[layer, frame])
            cache[layer, frame] = cache[layer, frame].where(active[j, ..., None, None], stale[layer, frame] + change)


def _video(
    network,
    prompts,
    noise,
    window,
    fixed,
    prefix,
    thresholds=None,
    budget=None,
    keep_sink=True,
    steps=FOUR_STEPS,
    clean=True,
    refresh=None,
):
    """`refresh` is None, or each later step's matrices for the later layers; [] recomputes only the first layer."""
    network.recomputed_layers = int(refresh is not None)
    chunk, total, grid = window.chunk, prefix.shape[1] + noise.shape[2], (noise.shape[3] // 2, noise.shape[4] // 2)
    size, sink_size = (total, 0) if window.size is None else (window.size, window.sink)
    video, depths = torch.cat([prefix, torch.zeros_like(noise[0])], 1), torch.zeros(total, *grid, dtype=torch.int64)
    cache, sink, current = {}, list(range(sink_size)), 0

    def seen(end):
        frames = [f for f in sink if f < end] + list(range(max(sink_size, end - size + sink_size), end))
        return {frame: i if window.relative else frame for i, frame in enumerate(frames)}

    starts = sorted({0, *range(prefix.shape[1] % chunk, total, chunk)})  # one prefix frame may come before the chunks
    for start, end in zip(starts, [*starts[1:], total], strict=True):
        own, here = range(start, end), slice(start, end)
        latest = max(frame for frame in prompts if frame <= start)
        prompt = prompts[latest]
        if latest != current:
            current, again = latest, list(range(max(0, start - size), start))
            if keep_sink and start > size:
                again = again[sink_size:]
            else:
                sink = list(range(again[0], again[0] + sink_size))
            network.flow(video[:, again], 0.0, prompt, cache, again, seen(start))

        if start >= prefix.shape[1]:
            generated = slice(start - prefix.shape[1], start - prefix.shape[1] + chunk)
            stale = {}  # each token's key and value from the last pass that computed it
            active = torch.ones(chunk, *grid, dtype=torch.bool)
            accepted = torch.zeros(chunk, *grid).double()  # each score over the threshold that it met
            for k, (timestep, sigma, noise_sigma) in enumerate(steps):
                before = video[:, here].clone()
                x = noise[k, :, generated]
                x = x if k == 0 else (1 - noise_sigma) * before + noise_sigma * x
                if k and refresh is not None and len(refresh):
                    _correct(cache, stale, own, active, [before, noise[k, :, generated]], refresh[k - 1])
                flow = network.flow(x, timestep, prompt, cache, own, seen(end), active if k else None)
                for i, frame in cache:
                    if frame in own:
                        computed = active[frame - start, ..., None, None]
                        stale[i, frame] = cache[i, frame].where(computed, stale.get((i, frame), 0))
                video[:, here] = (x - sigma * flow).where(
                    active.repeat_interleave(2, 1).repeat_interleave(2, 2), before
                )
                depths[here] += active
                if fixed is not None:
                    active = fixed[generated] > k + 1
                elif thresholds is not None and start > 0 and k + 1 < len(steps):
                    reference, threshold = (
                        (before, thresholds[1]) if k else (video[:, start - 1 : start], thresholds[0])
                    )
                    scores = references.draft_scores(video[None, :, here], reference[None], 0 if k else 1)[0][0]
                    scores = scores.where(active, accepted * threshold)
                    accepted, smoothed = scores / threshold, scipy_smooth(scores[None])[0]
                    if budget is not None:
                        threshold = smoothed[active].sort(descending=True)[0][round(budget[k] * active.numel())]
                    active = active & (smoothed > threshold)
        if clean or start < prefix.shape[1]:
            network.flow(video[:, here], 0.0, prompt, cache, own, seen(end))
    return video, depths
