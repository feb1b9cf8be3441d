"""The file in the user's cache where `specforce tune` keeps what it measured on a card, and what it chose."""

import os
import re
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..utils.files import check_format, read_json
from .attention_table import BUCKET, FEW_ROWS, read_entries

FORMAT = "specforce-tuning"
VERSION = 2  # it adds `earlier`, `short` and a shape's dtype
CURE = "run `specforce tune`"
DRIVER = Path("/sys/module/nvidia/version")
UNSAVED: dict[Path, dict[str, Any]] = {}  # records that this process could not write


class Shape(NamedTuple):
    """By default, a chunk of the 1.3B model at 480x832 under LongLive's full window."""

    heads: int = 12
    head_dim: int = 128
    keys: int = 18720
    rows: int = 4680
    dtype: str = "bfloat16"

    @property
    def torch_dtype(self) -> torch.dtype:
        return {"bfloat16": torch.bfloat16, "float16": torch.float16}[self.dtype]

    @property
    def work(self) -> int:
        return self.heads * self.keys * self.rows

    @property
    def row_counts(self) -> list[int]:
        """One for each bucket of an attention table."""
        return [rows for rows in (FEW_ROWS, *range(BUCKET, self.rows, BUCKET)) if rows < self.rows] + [self.rows]


class Measurement:
    """What a record says of one shape on one machine. Making it checks it."""

    def __init__(self, stored: dict[str, Any], path: Path) -> None:
        self.stored = stored
        self.shape = Shape(**stored["shape"])
        self.results = stored["results"]
        self.choices = stored["choices"]
        counts = [self.choices[name] or 1 for name in ("hopper_min_rows", "fp8_min_rows")] + list(self.shape[:4])
        if not self.shape.torch_dtype or not all(type(count) is int and count > 0 for count in counts):
            raise ValueError("its shape and row counts must be positive whole numbers")
        kinds = ("few_row_tiles", "many_row_tiles", "hopper_tiles", "int8_tiles")
        self.tiles = {name: _tiles(name, self.choices[name]) for name in kinds if self.choices[name] is not None}
        self.table = read_entries(path, self.choices["attention_table"])
        outcomes = {_outcome(result) for result in self.results.values()}
        # Our kernels go on with other tiles that passed. cuDNN is one kernel, however its keys are split.
        self.wrong = {
            kernel.removesuffix(" few").removesuffix(" many")
            for kernel, outcome in outcomes
            if outcome in ("wrong", "unrepeatable") and (kernel == "cudnn" or (kernel, "passed") not in outcomes)
        }


def record_path(card: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specforce"
    folder = Path(os.environ.get("SPECFORCE_CACHE") or cache).expanduser()
    return folder / f"tuning-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


def machine(card: str, sms: int) -> dict[str, Any]:
    """All that a record's results depend on."""
    from .. import __version__

    triton = next((found.version for found in metadata.distributions(name="triton")), None)
    versions = {"specforce": __version__, "torch": str(torch.__version__), "triton": triton}
    driver = DRIVER.read_text().strip() if os.path.exists(DRIVER) else "unknown"  # some containers hide it
    return {"card": card, "sms": sms, "driver": driver, **versions, "cudnn": torch.backends.cudnn.version()}


def read_record(card: str, sms: int) -> list[Measurement]:
    """This machine's measurements, the latest last. A damaged record raises ValueError."""
    path = record_path(card)
    try:
        stored = _stored(path)
        now = machine(card, sms) if stored else {}
        ours = [Measurement(entry, path) for entry in stored if entry["machine"] == now]
        if stored and not ours:
            then = stored[-1]["machine"]
            changes = [f"{name} was {then[name]} and is now {now[name]}" for name in now if then[name] != now[name]]
            warnings.warn(f"{path} is ignored, as {'; '.join(changes)}: {CURE}", stacklevel=2)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the tuning record {path} is damaged ({cause}); remove it, or {CURE}") from None
    return ours


def with_measurement(path: Path, new: dict[str, Any]) -> dict[str, Any]:
    """The record with this in place of the measurement of the same machine and shape."""
    subject = new["machine"], Shape(**new["shape"])
    earlier = [old for old in _stored(path) if old["machine"] != subject[0] or Shape(**old["shape"]) != subject[1]]
    return {"format": FORMAT, "version": VERSION, **new, "earlier": earlier}


def _stored(path: Path) -> list[dict[str, Any]]:
    if path not in UNSAVED and not os.path.exists(path):  # unlike Path.exists, it is false in a home that is unreadable
        return []
    record = UNSAVED.get(path) or read_json(path)
    if record.get("format") == FORMAT and isinstance(record.get("version"), int) and record["version"] > VERSION:
        warnings.warn(f"{path} is ignored, as its version was {record['version']}: upgrade specforce", stacklevel=3)
        return []
    check_format(path, record, FORMAT, VERSION)
    latest = {name: value for name, value in record.items() if name not in ("format", "version", "earlier")}
    return [*record.get("earlier", []), latest]


def _tiles(name: str, values: dict[str, Any]) -> Any:
    """Only tiles that the tuner tries are known to compile. Their last field, a cost, is free."""
    from ..triton_kernels.attention import tiles

    defaults = [size for pair in (tiles.PORTABLE, *tiles.HALF_PRECISION.values()) for size in pair]
    known: Any = tiles.FOR_FEW + tiles.FOR_MANY + defaults if "row" in name else tiles.FOR_HOPPER
    found = type(known[0])(**values)
    if not all(isinstance(value, int) and value >= 0 for value in found) or found[:-1] not in [x[:-1] for x in known]:
        raise ValueError(f"{name} must be tiles that `specforce tune` tries; got {values}")
    return found


def _outcome(result: dict[str, Any]) -> tuple[str, str]:
    match result:
        case {"kernel": str(kernel), "options": dict(), "outcome": str(outcome), "detail": str(), "us": dict(times)}:
            if all(rows.isdecimal() and time > 0 for rows, time in times.items()):
                return kernel, outcome
    raise ValueError("each result must have a kernel, options, an outcome, a detail and positive times by rows")
