"""The host's side of a split attention launch: its grid, its partial results and their merge."""

import contextvars
from typing import Any

import torch
import triton
from torch import Tensor

from .. import target
from ..common import cdiv, power_of_two, strides
from .merge import MERGE_ROWS, attention_merge_kernel
from .plan import Tiles, split_capacity


class Jobs:
    def __init__(
        self, q: Tensor, k_cache: Tensor, q_len: Tensor | None, kv_len: Tensor | None, packed: bool, tiles: Tiles
    ) -> None:
        rows, keys, _, _, resident, job_cost = tiles
        _, N, H, D = q.shape
        B = q.shape[0] if q_len is None else q_len.shape[0]
        S = k_cache.shape[1]
        lanes = target.current().sms * resident
        most = cdiv(N, rows) + B - 1 if packed else cdiv(N, rows) * B
        fewest = most if q_len is None else cdiv(N, rows) if packed else 1
        self.units = most * H
        self.capacity = split_capacity(fewest, most, H, S, keys, lanes, job_cost)
        self.partial = q.new_empty((self.capacity, rows, D), dtype=torch.float32)
        self.lse = q.new_empty((self.capacity, rows), dtype=torch.float32)
        self.q_len = None if q_len is None else q_len.contiguous()
        self.kv_len = None if kv_len is None else kv_len.contiguous()
        self.sizes = (B, N, S, H, lanes, self.capacity)
        self.constants = {
            "PACKED": packed,
            "D": D,
            "BD": max(16, power_of_two(D)),  # a product on tensor cores needs 16 columns
            "BM": rows,
            "BN": keys,
            "VIDEOS": max(2, power_of_two(B)),
            "OVERHEAD": job_cost,
        }

    def launch(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        def with_scratch() -> None:
            triton.set_allocator(lambda size, alignment, stream: self.lse.new_empty(size, dtype=torch.int8))
            kernel[(max(self.units, self.capacity),)](*arguments, **options, enable_fp_fusion=True)

        # Descriptors need scratch memory. Triton keeps its allocator in a context variable: a copy spares the caller's.
        contextvars.copy_context().run(with_scratch)

    def merge(self, out: Tensor, index: Tensor | None, lse: Tensor | None = None) -> None:
        if self.capacity:
            grid = min(self.units, self.capacity // 2), self.constants["BM"] // MERGE_ROWS.value
            attention_merge_kernel[grid](
                out, strides(out), self.q_len, self.kv_len, index, self.partial, self.lse, lse, strides(lse),
                *self.sizes, **self.constants,
            )  # fmt: skip
