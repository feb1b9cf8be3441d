"""The file in the user's cache where `specforce tune` keeps what it measured on a card, and what it chose."""

import ctypes
import os
import re
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..utils.files import check_format, read_json
from .attention_table import read_entries

FORMAT = "specforce-tuning"
VERSION = 1
CURE = "run `specforce tune`"


def record_path(card: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specforce"
    folder = Path(os.environ.get("SPECFORCE_CACHE") or cache).expanduser()
    return folder / f"tuning-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


def machine(card: str, sms: int) -> dict[str, Any]:
    """All that a record's results depend on."""
    from .. import __version__

    triton = next((found.version for found in metadata.distributions(name="triton")), None)
    versions = {"specforce": __version__, "torch": str(torch.__version__), "triton": triton}
    return {"card": card, "sms": sms, "driver": driver_version(), **versions, "cudnn": torch.backends.cudnn.version()}


def driver_version() -> str:
    """From NVML, which comes with the driver. Some containers leave it out."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    text = ctypes.create_string_buffer(96)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode() or "unknown"


def read_record(card: str, sms: int) -> dict[str, Any] | None:
    """This machine's record. One of another machine is ignored with a warning, and a damaged one raises ValueError."""
    path = record_path(card)
    if not os.path.exists(path):  # unlike Path.exists, it takes a home that cannot be read for an empty one
        if others := sorted(path.parent.glob("tuning-*.json")) if os.path.isdir(path.parent) else []:
            warnings.warn(f"{others[0]} is ignored, as it is of another card than {card}: {CURE}", stacklevel=2)
        return None
    try:
        record = read_json(path)
        if record.get("format") == FORMAT and isinstance(record.get("version"), int) and record["version"] > VERSION:
            changes = [f"the format's version was {record['version']} and is now {VERSION}"]
        else:
            check_format(path, record, FORMAT, VERSION)
            changes = _changes(record["machine"], machine(card, sms))
        if changes:
            warnings.warn(f"{path} is ignored, as {'; '.join(changes)}: {CURE}", stacklevel=2)
            return None
        tuning_fields(record, path)
        for result in record["results"].values():
            _check_result(result)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the tuning record {path} is damaged ({cause}); remove it, or {CURE}") from None
    return record


def tuning_fields(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """The record's choices, as fields of `Tuning`."""
    from ..triton_kernels.attention.tiles import HopperTiles, Tiles

    choices = record["choices"]
    kinds = {"few_row_tiles": Tiles, "many_row_tiles": Tiles, "hopper_tiles": HopperTiles, "int8_tiles": HopperTiles}
    fields: dict[str, Any] = {name: _tiles(kind, choices[name]) for name, kind in kinds.items()}
    for name in ("hopper_min_rows", "fp8_min_rows"):
        if choices[name] is not None and not _is_count(choices[name]):
            raise ValueError(f"{name} must be a row count or null; got {choices[name]!r}")
    return fields | {
        "hopper_min_rows": choices["hopper_min_rows"],
        "hopper_passed_on": (torch.bfloat16, int(record["shape"]["head_dim"])),
        "attention_table": read_entries(path, choices["attention_table"]),
    }


def _changes(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{name} was {stored[name]} and is now {value}" for name, value in now.items() if stored[name] != value]


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _tiles(kind: Any, values: dict[str, Any] | None) -> Any:
    if values is None:
        return None
    if not all(isinstance(value, bool) if name == "turns" else _is_count(value) for name, value in values.items()):
        raise ValueError(f"tiles must have positive whole sizes; got {values}")
    return kind(**values)


def _check_result(result: dict[str, Any]) -> None:
    match result:
        case {"kernel": str(), "options": dict(), "outcome": str(), "detail": str(), "us": dict(times)}:
            if all(rows.isdecimal() and time > 0 for rows, time in times.items()):
                return
    raise ValueError("each result must have a kernel, options, an outcome, a detail and positive times by rows")
