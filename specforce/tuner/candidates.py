"""The candidates for a card, the most valuable first."""

import importlib.util
from functools import partial

import torch

from ..ops.attention.select import MAX_SPLITS, rank_splits
from ..ops.attention_table import BUCKET, FEW_ROWS, bucket
from ..triton_kernels import target
from ..triton_kernels.attention.tiles import HopperTiles, Tiles, pick_tiles
from . import calls
from .calls import Shape
from .trial import Candidate

FOR_FEW = [Tiles(64, 64, 4, 3, 2), Tiles(64, 64, 4, 5, 1), Tiles(64, 128, 4, 3, 1), Tiles(64, 32, 4, 4, 2)]
FOR_MANY = [Tiles(128, 128, 8, 3, 1), Tiles(128, 128, 8, 2, 1), Tiles(128, 64, 8, 3, 1), Tiles(64, 64, 4, 3, 2)]
FOR_HOPPER = [HopperTiles(turns=False), HopperTiles(stages=3)]
FOR_INT8 = [HopperTiles(stages=3), HopperTiles(turns=False)]
WIDEST_HEAD = 128  # tiles that fit it fit every model, so only such heads try others than the defaults


def candidates_for(shape: Shape, device: torch.device, sms: int) -> list[Candidate]:
    card = _target(device, sms)
    few = [rows for rows in shape.row_counts if rows <= FEW_ROWS]
    many = [rows for rows in shape.row_counts if rows > FEW_ROWS]
    defaults = [_triton(shape, pick_tiles(card, rows[0], 2), rows) for rows in (many, few) if rows]
    is_hopper = card.arch == 90 and card is not target.INTERPRETER

    candidates = list(defaults)
    if is_hopper:
        candidates += [_gluon("hopper", shape, HopperTiles()), _gluon("int8", shape, HopperTiles())]
    if device.type == "cuda":
        candidates += _cudnn(shape, sms)
        for dtype in ("bf16", "fp8"):
            name = f"linear {dtype}"
            candidates.append(Candidate(name, name, {}, partial(calls.linear_calls, shape, dtype == "fp8")))
    if is_hopper and importlib.util.find_spec("flash_attn_interface"):
        candidates.append(Candidate("FlashAttention-3", "flash", {}, partial(calls.flash_calls, shape)))
    if shape.head_dim == WIDEST_HEAD:
        if is_hopper:
            candidates += [_gluon("hopper", shape, tiles) for tiles in FOR_HOPPER]
            candidates += [_gluon("int8", shape, tiles) for tiles in FOR_INT8]
        candidates += [_triton(shape, tiles, many) for tiles in FOR_MANY if many]
        candidates += [_triton(shape, tiles, few) for tiles in FOR_FEW]
    return list({candidate.name: candidate for candidate in candidates}.values())


def _target(device: torch.device, sms: int) -> target.Target:
    """Triton's own answer would take a CUDA context, of which a card in exclusive mode has only one."""
    if target.INTERPRETED:
        return target.INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    return target.Target(10 * major + minor, sms, row_tile=0)


def _triton(shape: Shape, tiles: Tiles, row_counts: list[int]) -> Candidate:
    kernel = "triton few" if row_counts[0] <= FEW_ROWS else "triton many"
    name = f"{kernel} rows, {tiles.rows}x{tiles.keys}, {tiles.stages} stages"
    return Candidate(name, kernel, tiles._asdict(), partial(calls.triton_calls, shape, tiles, row_counts))


def _gluon(kernel: str, shape: Shape, tiles: HopperTiles) -> Candidate:
    name = f"{kernel}, {tiles.stages} stages{'' if tiles.turns else ', no turns'}"
    make = calls.hopper_calls if kernel == "hopper" else calls.int8_calls
    return Candidate(name, kernel, tiles._asdict(), partial(make, shape, tiles))


def _cudnn(shape: Shape, sms: int) -> list[Candidate]:
    """cuDNN plans anew for each shape, so beside one split a row count tries only its two most promising."""
    promising = {
        rows: rank_splits(shape.heads * bucket(rows) // BUCKET, shape.keys, sms)[:2] for rows in shape.row_counts
    }
    candidates = []
    for splits in dict.fromkeys([1, *promising[shape.rows], *range(2, MAX_SPLITS + 1)]):
        if row_counts := [rows for rows, best in promising.items() if splits in (1, *best)]:
            make = partial(calls.cudnn_calls, shape, splits, row_counts)
            candidates.append(Candidate(f"cudnn, split in {splits}", "cudnn", {"splits": splits}, make))
    return candidates
