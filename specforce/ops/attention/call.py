"""The arguments of one attention call, which the engine and the public ops pass unchanged to a kernel's launcher."""

from typing import NamedTuple

from torch import Tensor


class AttentionCall(NamedTuple):
    """The arguments of one attention call. A key count that the host knows is given by slicing the caches."""

    q: Tensor  # [B, N, H, D]
    k_cache: Tensor  # [B, S, Hkv, D], or with any number of batch entries that `cache_index` picks from
    v_cache: Tensor
    scale: float
    kv_len: Tensor | None = None  # [B]
    q_len: Tensor | None = None  # [B]. A kernel leaves the other rows of `out` and `lse` alone
    last_key_bias: Tensor | None = None  # float32 [B]
    packed: bool = False  # q is [1, N, H, D] and holds video after video, `q_len` rows of each
    row_index: Tensor | None = None  # contiguous [B, N]: each video's rows are the first `q_len` that it lists
    q_copies: Tensor | None = None  # from the engine: a copy of q for each of cuDNN's splits, padded to a bucket
    cache_index: Tensor | None = None  # [B]
    key_ranges: Tensor | None = None  # [B or 1, H or 1, R, 2]: the slots that each head reads
    block_lists: Tensor | None = None  # from the engine: those ranges, as `list_key_blocks` has cut them into tiles
    k_scale: Tensor | None = None  # contiguous float32 [B, H, D], for the 8-bit cache of `ops/int8_cache.py`
    v_scale: Tensor | None = None
    out: Tensor | None = None  # like q. Without it, the kernel allocates its result
    lse: Tensor | None = None  # float32 [B, H, N], for the kernel to fill with the natural log-sum-exps

    @property
    def extension(self) -> str | None:
        """The first option in use that only a kernel with `takes_ranges` supports, as an error names it; or None."""
        options = {"return_lse": self.lse, "cache_index": self.cache_index, "key_ranges": self.key_ranges}
        if asked := [name for name, value in options.items() if value is not None]:
            return asked[0]
        return "a k_cache with fewer heads than q" if self.k_cache.shape[2] != self.q.shape[2] else None

    @property
    def is_plain(self) -> bool:
        """Whether the shapes describe the call fully: no length is on the device, and there is no bias."""
        return self.kv_len is None and self.q_len is None and self.last_key_bias is None

    def new_out(self) -> Tensor:
        """Return `out`, or allocate it. Rows that the kernel will leave alone are zero."""
        if self.out is not None:
            return self.out
        if self.q_len is not None and not self.packed:
            return self.q.new_zeros(self.q.shape)
        return self.q.new_empty(self.q.shape)
