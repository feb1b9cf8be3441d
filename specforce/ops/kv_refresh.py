"""Correcting the keys and values of committed tokens, which their last pass has left stale."""

import torch
from torch import Tensor

from .backends import register
from .checks import BOOL, FLOAT32, FLOATS, INDICES, Arguments
from .kv_cache import rotate

MAX_RANK = 256  # the kernel keeps a tile's low-rank values in registers


def kv_refresh(
    k_cache: Tensor,
    v_cache: Tensor,
    saved: Tensor,
    index: Tensor,
    is_new: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    features: Tensor,
    down: Tensor,
    up: Tensor,
    *,
    backend: str = "auto",
) -> None:
    """Set every layer's key and value of the tokens in `index` to `stale + [stale, features] @ down @ up`.

    `stale` is a token's key without RoPE and its value, side by side, as its last real pass wrote them. The new key
    is rotated again. A batch's videos lie one after another along S and N.

    k_cache, v_cache:  [L, S, H, D], for L layers
    saved:             [L, N, 2*H*D]: where `stale` is kept from call to call, so that corrections do not pile up
    index:             integers [M], the distinct tokens to refresh; one outside [0, N) is padding
    is_new:            bool [N], the tokens whose `stale` is still in the cache, from where this call saves it
    slots:             integers [N], each token's cache slot; one outside [0, S) writes nothing
    cos, sin:          float32 [N, D/2]
    features:          [N, E], further inputs of the map
    down, up:          [L, 2*H*D + E, R] and [L, R, 2*H*D], with a rank R of at most 256
    """
    args = Arguments("L S H D", FLOATS, k_cache=k_cache)
    _, _, H, D = k_cache.shape
    if D % 2 or not H * D:
        raise ValueError(f"k_cache must have heads of an even width D, as pairs are rotated; got {list(k_cache.shape)}")
    args.sizes.update({"D/2": D // 2, "2*H*D": 2 * H * D})
    args.add("L S H D", v_cache=v_cache)
    args.add("L N 2*H*D", saved=saved)
    args.add("M", INDICES, index=index)
    args.add("N", BOOL, is_new=is_new)
    args.add("N", INDICES, slots=slots)
    args.add("N D/2", FLOAT32, cos=cos, sin=sin)
    args.add("N E", features=features)
    args.sizes["2*H*D+E"] = 2 * H * D + features.shape[1]
    args.add("L 2*H*D+E R", down=down)
    args.add("L R 2*H*D", up=up)
    if not 1 <= up.shape[1] <= MAX_RANK:
        raise ValueError(f"down and up must have a rank R of 1 to {MAX_RANK}; got {up.shape[1]}")
    args.writes("k_cache", "v_cache", "saved")
    torch.ops.specforce.kv_refresh(k_cache, v_cache, saved, index, is_new, slots, cos, sin, features, down, up, backend)


def read_unrotated(k_cache: Tensor, v_cache: Tensor, slots: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return float32 [L, N, 2*H*D]: the keys in these slots, without RoPE, and then their values."""
    k = rotate(k_cache[:, slots].float(), cos, -sin)
    return torch.cat([k.flatten(2), v_cache[:, slots].float().flatten(2)], 2)


@register(mutates=("k_cache", "v_cache", "saved"), kernel="kv_refresh")
def kv_refresh_torch(
    k_cache: Tensor,
    v_cache: Tensor,
    saved: Tensor,
    index: Tensor,
    is_new: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    features: Tensor,
    down: Tensor,
    up: Tensor,
) -> None:
    L, S, H, D = k_cache.shape
    slots = slots.long()
    tokens = index[(index >= 0) & (index < len(slots))].long()
    tokens = tokens[(slots[tokens] >= 0) & (slots[tokens] < S)]
    new = tokens[is_new[tokens]]
    saved[:, new] = read_unrotated(k_cache, v_cache, slots[new], cos[new], sin[new]).to(saved.dtype)

    stale = saved[:, tokens].float()
    inputs = torch.cat([stale, features[tokens].float().expand(L, -1, -1)], 2)
    low = (inputs @ down.float()).to(saved.dtype)
    k, v = torch.baddbmm(stale, low.float(), up.float()).unflatten(2, (2, H, D)).unbind(2)
    k_cache[:, slots[tokens]] = rotate(k, cos[tokens], sin[tokens]).to(k_cache.dtype)
    v_cache[:, slots[tokens]] = v.to(v_cache.dtype)
