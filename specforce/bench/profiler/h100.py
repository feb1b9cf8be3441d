"""The time to expect of each kernel on an H100, from rates that others have achieved there.

A roofline assumes peak rates and full waves. This model prices a GEMM, a convolution or an attention as its waves of
tiles, and any other kernel by its bytes. docs/estimates.md gives the source of each rate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...utils.arithmetic import cdiv, round_up
from .tracing import Call
from .work import TO_HOST, Attention, Convolution, Gemm, Work

SMS = 132
TILE = 128  # rows, and keys, of attention
MAX_SPLITS = 8
PCIE_BYTES_PER_US = 40e3
WIDE_HEAD_FLOPS_PER_US = 100e6  # SDPA's memory-efficient kernel, on the VAE's one head of 384

# The tiles that cuBLAS and cuDNN choose from: rows, columns, and the share of the main loop's rate that each reaches.
GEMM_TILES = (
    (128, 256, 1), (256, 128, 1), (128, 192, 0.98), (192, 128, 0.98), (128, 128, 0.92), (128, 64, 0.7), (64, 64, 0.5),
)  # fmt: skip
CONVOLUTION_TILES = (
    (256, 128, 1), (128, 256, 1), (128, 192, 0.98), (128, 128, 0.92), (256, 96, 0.92), (256, 64, 0.72), (128, 64, 0.62),
    (128, 32, 0.38),
)  # fmt: skip
TILE_OVERHEAD = {16: 96, 8: 256}  # by bits: a tile's prologue and epilogue take as long as so much more K
GELU_EPILOGUE = 1.04


class Rates(NamedTuple):
    attention_us: dict[str, float]  # for one tile of rows on one tile of keys, at heads of 128, on one SM
    attention_job_us: float  # to start and end one CTA
    gemm_tflops: dict[int, float]  # of the main loop, by bits
    convolution_tflops: float
    l2_terabytes: float  # a second
    hbm_terabytes: float
    ramp_us: float  # to fill and drain the GPU
    gap_us: float  # between two nodes of a CUDA graph
    bubble_us: float  # that the GPU idles after the host has read from it


FAST = Rates({"hopper": 1.52, "triton": 2.15, "int8": 1.03}, 3.5, {16: 790, 8: 1450}, 790, 8.0, 3.0, 1, 0.8, 500)
LIKELY = Rates({"hopper": 1.70, "triton": 2.35, "int8": 1.20}, 5.5, {16: 720, 8: 1300}, 720, 6.5, 2.7, 2, 1.3, 1000)
SLOW = Rates({"hopper": 1.95, "triton": 2.60, "int8": 1.45}, 8.0, {16: 650, 8: 1100}, 600, 5.0, 2.4, 3, 2.5, 2500)


def expected_ms(work: Work, rates: Rates = LIKELY) -> float:
    """Return the time of one call, without the gap before it."""
    shape = work.shape
    if isinstance(shape, Gemm):
        arithmetic_us = _gemm_us(shape, work.bits, rates) * (GELU_EPILOGUE if work.name == "linear_gelu" else 1)
    elif isinstance(shape, Convolution):
        arithmetic_us = _convolution_us(shape, rates)
    elif isinstance(shape, Attention):
        arithmetic_us = _attention_us(work, shape, rates)
    else:
        arithmetic_us = work.flops / (1e6 * rates.gemm_tflops[16])
    bytes_per_us = 2 * PCIE_BYTES_PER_US if work.name == TO_HOST else 1e6 * rates.hbm_terabytes  # read and written
    return (max(arithmetic_us, work.bytes / bytes_per_us) + rates.ramp_us) / 1e3


def expected_gaps_ms(calls: Sequence[Call], rates: Rates = LIKELY) -> float:
    """Return the time between these calls. The host waits for each of the sampler's reads, but not for frames."""
    reads = sum(call.work.name == TO_HOST and call.stage != "decoder" for call in calls)
    return (len(calls) * rates.gap_us + reads * rates.bubble_us) / 1e3


def total_ms(calls: Sequence[Call], rates: Rates = LIKELY) -> float:
    """Return the time of these calls, with their gaps."""
    return sum(expected_ms(call.work, rates) for call in calls) + expected_gaps_ms(calls, rates)


def _waves_us(tiles: int, tile_flops: int, tflops: float) -> float:
    """Return the time of so many tiles, each of which has an SM to itself."""
    return cdiv(tiles, SMS) * tile_flops * SMS / (1e6 * tflops)


def _gemm_us(shape: Gemm, bits: int, rates: Rates) -> float:
    def with_tile(rows: int, columns: int, efficiency: float) -> float:
        tiles = cdiv(shape.m, rows) * cdiv(shape.n, columns)
        tile_flops = 2 * rows * columns * (shape.k + TILE_OVERHEAD[bits])
        return _waves_us(tiles, tile_flops, efficiency * rates.gemm_tflops[bits])

    return min(with_tile(*tile) for tile in GEMM_TILES)


def _convolution_us(shape: Convolution, rates: Rates) -> float:
    """Price an implicit GEMM, which also reads each tile's operands from L2. Two CTAs share their weights."""
    k = math.prod(shape.taps) * round_up(shape.in_channels, 32)

    def with_tile(rows: int, columns: int, efficiency: float) -> float:
        tiles = cdiv(math.prod(shape.pixels), rows) * cdiv(shape.out_channels, columns)
        tile_flops = 2 * rows * columns * (k + TILE_OVERHEAD[16])
        l2_bytes = 2 * tiles * (rows + min(columns, shape.out_channels) / 2) * k
        tensor_core_us = _waves_us(tiles, tile_flops, efficiency * rates.convolution_tflops)
        return max(tensor_core_us, l2_bytes / (1e6 * rates.l2_terabytes))

    return min(with_tile(*tile) for tile in CONVOLUTION_TILES)


def _attention_us(work: Work, shape: Attention, rates: Rates) -> float:
    if work.backend is None:
        return work.flops / WIDE_HEAD_FLOPS_PER_US
    block_us = rates.attention_us["int8" if work.bits == 8 else work.backend] * shape.head_dim / TILE
    tiles = shape.heads * cdiv(shape.rows, TILE)
    if work.name == "cross_attention":  # its CTAs are small, and several share an SM
        return tiles / SMS * cdiv(shape.keys, TILE) * block_us

    def with_splits(splits: int) -> float:
        job_us = cdiv(shape.keys, TILE * splits) * block_us + rates.attention_job_us
        if splits == 1:
            return cdiv(tiles, SMS) * job_us
        partial_bytes = shape.rows * shape.heads * shape.head_dim * (4 * splits + 2)
        combining_us = partial_bytes / (1e6 * rates.hbm_terabytes) + rates.ramp_us + rates.gap_us
        return cdiv(tiles * splits, SMS) * job_us + combining_us

    return min(map(with_splits, range(1, MAX_SPLITS + 1)))
