"""The candidates for a card, the most valuable first."""

import importlib.util
from functools import partial

import torch

from ..ops.attention.hopper import HEAD_DIMS
from ..ops.attention.select import MAX_SPLITS, rank_splits
from ..ops.attention_table import BUCKET, FEW_ROWS, bucket
from ..ops.tuning_record import Shape
from ..triton_kernels import target
from ..triton_kernels.attention.tiles import FOR_FEW, FOR_HOPPER, FOR_MANY, HopperTiles, Tiles, pick_tiles
from . import calls
from .trial import Candidate

WIDEST_HEAD = 128  # tiles that fit it fit every model, so only such heads try others than the defaults
KERNELS = {"FlashAttention-3": "flash"}  # the record's name for a rival, where it is not its own


def candidates_for(shape: Shape, device: torch.device, sms: int) -> list[Candidate]:
    card = _target(device, sms)
    few = [rows for rows in shape.row_counts if rows <= FEW_ROWS]
    many = [rows for rows in shape.row_counts if rows > FEW_ROWS]
    defaults = [_triton(shape, pick_tiles(card, rows[0], 2, shape.head_dim), rows) for rows in (many, few) if rows]
    is_hopper = card.arch == 90 and card is not target.INTERPRETER and shape.head_dim in HEAD_DIMS

    candidates = list(defaults)
    if is_hopper:
        candidates += [_gluon(kernel, shape, HopperTiles(), shape.row_counts) for kernel in ("hopper", "int8")]
    if device.type == "cuda":
        candidates += _cudnn(shape, sms)
        for dtype in ("bf16", "fp8"):
            name = f"linear {dtype}"
            candidates.append(Candidate(name, name, {}, partial(calls.linear_calls, shape, dtype == "fp8")))
        for name, (module, _, _) in calls.RIVALS.items():
            if importlib.util.find_spec(module.partition(".")[0]):
                candidates.append(Candidate(name, KERNELS.get(name, name), {}, partial(calls.rival_calls, shape, name)))
    if shape.head_dim == WIDEST_HEAD:
        for kernel in ("hopper", "int8") if is_hopper else ():
            candidates += [_gluon(kernel, shape, tiles, shape.row_counts) for tiles in FOR_HOPPER]
        candidates += [_triton(shape, tiles, many) for tiles in FOR_MANY if many]
        candidates += [_triton(shape, tiles, few) for tiles in FOR_FEW]
    return list({candidate.name: candidate for candidate in candidates}.values())


def few_candidates(shape: Shape, device: torch.device, sms: int) -> list[Candidate]:
    """For a short trial: the three kernels that `auto` chooses among, as they come, at up to four row counts."""
    rows = sorted({min(bucket(-(-shape.rows // part)), shape.rows) for part in (16, 4, 2, 1)})
    splits = {count: _promising_splits(shape, count, sms)[0] for count in rows}
    options = {str(count): splits[count] for count in rows}
    return [
        _triton(shape, pick_tiles(_target(device, sms), rows[0], 2), rows),
        _gluon("hopper", shape, HopperTiles(), rows, repeats=100),
        Candidate("cudnn", "cudnn", options, partial(calls.cudnn_calls, shape, splits)),
    ]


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


def _gluon(kernel: str, shape: Shape, tiles: HopperTiles, row_counts: list[int], repeats: int = 1000) -> Candidate:
    name = f"{kernel}, {tiles.stages} stages{'' if tiles.turns else ', no turns'}"
    make = calls.hopper_calls if kernel == "hopper" else calls.int8_calls
    return Candidate(name, kernel, tiles._asdict(), partial(make, shape, tiles, row_counts, repeats))


def _cudnn(shape: Shape, sms: int) -> list[Candidate]:
    """cuDNN plans anew for each shape, so beside one split a row count tries only its two most promising."""
    promising = {rows: _promising_splits(shape, rows, sms) for rows in shape.row_counts}
    candidates = []
    for splits in dict.fromkeys([1, *promising[shape.rows], *range(2, MAX_SPLITS + 1)]):
        if row_counts := [rows for rows, best in promising.items() if splits in (1, *best)]:
            make = partial(calls.cudnn_calls, shape, dict.fromkeys(row_counts, splits))
            candidates.append(Candidate(f"cudnn, split in {splits}", "cudnn", {"splits": splits}, make))
    return candidates


def _promising_splits(shape: Shape, rows: int, sms: int) -> list[int]:
    return rank_splits(shape.heads * bucket(rows) // BUCKET, shape.keys, sms)[:2]
