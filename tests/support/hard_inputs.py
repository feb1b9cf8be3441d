"""Inputs of attention that are not Gaussian with a mean of zero, which hides what narrow sums and scales lose."""

import torch

from specforce import ops
from support import DEVICE

HARD_INPUTS = {  # and the error that 8 bits may have on each
    "gaussian": 0.045,
    "an offset in v": 0.006,
    "an offset in k": 0.05,
    "outlier channels in k": 0.085,
    "a sink first": 0.04,
    "a sink last": 0.04,
}


def hard_inputs(kind, rows, keys):
    """Return q, k and v for one head of 128, in bfloat16."""
    q, k, v = (torch.randn(1, n, 1, 128) for n in (rows, keys, keys))
    if kind == "an offset in v":
        v += torch.randn(128)
    if kind == "an offset in k":
        k[..., -4:] += 10
    if kind == "outlier channels in k":
        k[..., -4:] *= 10
        q[..., -4:] /= 10
    if "sink" in kind:  # a logit of 14 and no value, so that all the other keys' small weights make the result
        direction = torch.randn(128).sign() * (1 + torch.rand(128))
        direction /= direction.norm()
        q += (14 - q @ direction)[..., None] * direction
        k -= (k @ direction)[..., None] * direction
        v += torch.randn(128)
        place = 0 if "first" in kind else -1
        k[:, place], v[:, place] = 128**0.5 * direction, 0
    return (x.to(DEVICE, torch.bfloat16) for x in (q, k, v))


AWKWARD_RANGES = [  # for four heads on 1,403 keys
    [
        [(0, 260), (300, 301), (301, 430), (520, 1500)],  # adjacent, and past the length
        [(0, 0), (0, 0), (0, 0), (0, 0)],
        [(-9, 3), (9, 4), (128, 384), (1402, 1403)],  # whole tiles, and the last key alone
        [(5, 1300), (1450, 1490), (0, 0), (0, 0)],
    ]
]


def poison_outside(ranges, kv_len, *caches):
    slots = torch.arange(caches[0].shape[1], device=DEVICE)
    is_read = ((ranges[..., :1] <= slots) & (slots < ranges[..., 1:])).any(2) & (slots < kv_len[:, None, None])
    for cache in caches:
        cache.masked_fill_(~is_read.mT[..., None], torch.nan)


def filled_store(k, v, backend):
    """Return an 8-bit cache of k and v whose scales have headroom, as the engine's do."""
    return ops.Int8KV(k, v, k.shape[1], backend=backend)


def int8_call(q, k, v, backend):
    cache = filled_store(k, v, backend)
    return lambda: ops.int8_cached_attention(q, cache, backend=backend)
