"""The kernels' settings for a GPU: defaults, a measured attention table, and the record of `specforce tune`."""

import hashlib
import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..utils.arithmetic import round_up
from ..utils.files import check_format, read_json
from .backends import arch_of

if TYPE_CHECKING:
    from ..triton_kernels.attention.plan import HopperTiles, Tiles

TABLE_FORMAT = {"format": "specforce-attention-table", "version": 1}
SHIPPED = Path(__file__).with_name("attention_tables")
BUCKET = 128  # rows: one tile of the attention kernels
FEW_ROWS = 64  # a bucket of its own: our kernel has a smaller tile for it
FORMAT = "specforce-tuning"
VERSION = 2  # version 2 adds `earlier`, `short` and a shape's dtype
CURE = "run `specforce tune`"
DRIVER = Path("/sys/module/nvidia/version")
UNSAVED: dict[Path, dict[str, Any]] = {}  # records that this process could not write


class AttentionChoice(NamedTuple):
    """The attention kernel that runs a call, and the reason for that choice."""

    backend: str  # "torch", "triton", "hopper" or "cudnn"
    splits: int | None  # cuDNN's split-K factor; our kernels derive their own on the device
    reason: str


def bucket(rows: int) -> int:
    return round_up(rows, BUCKET)


def table_rows(rows: int) -> int:
    return FEW_ROWS if rows <= FEW_ROWS else bucket(rows)


def load_table(gpu_name: str) -> dict[tuple[int, ...], AttentionChoice]:
    """Load this GPU's attention table, keyed by (rows, H, D, keys).

    It is the file that SPECFORCE_ATTENTION_TABLE names, or else a shipped one. Without either, the table is empty.
    """
    named = os.environ.get("SPECFORCE_ATTENTION_TABLE")
    paths = [Path(named)] if named else sorted(SHIPPED.glob("*.json"))
    for path in paths:
        table = read_json(path)
        found = {key: table.get(key) for key in TABLE_FORMAT}
        if found != TABLE_FORMAT or not isinstance(table.get("entries"), list):
            raise ValueError(f"{path} must be an attention table with {TABLE_FORMAT} and entries; got {found}")
        if table.get("card") == gpu_name:
            return dict(_entry(path, entry) for entry in table["entries"])
        if named:
            raise ValueError(f"{path} must be a table of this GPU, {gpu_name}; got one of {table.get('card')}")
    return {}


def _entry(path: Path, entry: Any) -> tuple[tuple[int, ...], AttentionChoice]:
    match entry:
        case {"rows": int(rows), "heads": int(H), "head_dim": int(D), "keys": int(keys), "backend": backend}:
            splits = entry.get("splits") if backend == "cudnn" else None
            if backend == "triton" or (isinstance(splits, int) and splits > 0 and keys % splits == 0):
                return (rows, H, D, keys), AttentionChoice(backend, splits, f"measured: {path.name}")
    expected = "rows, heads, head_dim, keys, and backend triton, or cudnn with splits that divide the keys"
    raise ValueError(f"each entry of {path} must have {expected}; got {entry}")


class Shape(NamedTuple):
    """An attention problem to tune for. The default is a chunk of Wan 1.3B at 480x832 under LongLive's full window."""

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
        """The row counts to measure: one for each bucket of an attention table."""
        return [rows for rows in (FEW_ROWS, *range(BUCKET, self.rows, BUCKET)) if rows < self.rows] + [self.rows]


class Measurement:
    """A tuning record's results for one shape on one machine. The constructor validates them."""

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
        self.table = dict(_entry(path, entry) for entry in self.choices["attention_table"])
        outcomes = {_outcome(result) for result in self.results.values()}
        # One of our kernels stays in use if any of its tiles passed. cuDNN is one kernel, however its keys are split.
        self.wrong = {
            kernel.removesuffix(" few").removesuffix(" many")
            for kernel, outcome in outcomes
            if outcome in ("wrong", "unrepeatable") and (kernel == "cudnn" or (kernel, "passed") not in outcomes)
        }


def record_path(gpu_name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specforce"
    folder = Path(os.environ.get("SPECFORCE_CACHE") or cache).expanduser()
    return folder / f"tuning-{re.sub(r'[^a-z0-9]+', '-', gpu_name.lower())}.json"


def kernel_source_hash(package: Path = Path(__file__).parents[1], with_cuda: bool = False) -> str:
    """Hash the Triton kernels' source, so that a rewritten kernel does not inherit the old one's verdict or time.

    with_cuda:  also hash `csrc/`, which lies beside the package in a checkout
    """
    files = sorted((package / "triton_kernels").rglob("*.py"))
    if with_cuda:
        files += sorted((package.parent / "csrc").glob("*.cu*"))
    digest = hashlib.blake2b(digest_size=8)
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def driver_version() -> str | None:
    """Return the NVIDIA driver's version; None if there is no driver, or a container hides it."""
    return DRIVER.read_text().strip() if os.path.exists(DRIVER) else None


def machine(gpu_name: str, sms: int) -> dict[str, Any]:
    """Return the hardware and software versions that a tuning record's results depend on."""
    from .. import __version__

    triton = next((found.version for found in metadata.distributions(name="triton")), None)
    versions = {
        "specforce": __version__,
        "kernels": kernel_source_hash(),
        "torch": str(torch.__version__),
        "triton": triton,
    }
    driver = driver_version() or "unknown"
    return {"card": gpu_name, "sms": sms, "driver": driver, **versions, "cudnn": torch.backends.cudnn.version()}


def read_record(gpu_name: str, sms: int) -> list[Measurement]:
    """Return this machine's measurements, the latest last. A damaged record raises ValueError."""
    path = record_path(gpu_name)
    try:
        stored = _stored(path)
        now = machine(gpu_name, sms) if stored else {}
        ours = [Measurement(entry, path) for entry in stored if entry["machine"] == now]
        if stored and not ours:
            then = {"kernels": "unknown"} | stored[-1]["machine"]  # release 0.1.0 did not record it
            changes = [f"{name} was {then[name]} and is now {now[name]}" for name in now if then[name] != now[name]]
            warnings.warn(f"{path} is ignored, as {'; '.join(changes)}: {CURE}", stacklevel=2)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the tuning record {path} is damaged ({cause}); remove it, or {CURE}") from None
    return ours


def with_measurement(path: Path, new: dict[str, Any]) -> dict[str, Any]:
    """Return the stored record, with `new` in place of any measurement of the same machine and shape."""
    subject = new["machine"], Shape(**new["shape"])
    earlier = [old for old in _stored(path) if old["machine"] != subject[0] or Shape(**old["shape"]) != subject[1]]
    return {"format": FORMAT, "version": VERSION, **new, "earlier": earlier}


def check_replaceable(path: Path) -> None:
    """Refuse to write over the record of a later release, whose measurements this one cannot carry over."""
    try:
        record = read_json(path)
    except (ValueError, OSError):
        return
    if _is_newer(record):
        raise ValueError(f"{path} is from a later release; upgrade specforce, or set SPECFORCE_CACHE to another folder")


def _is_newer(record: dict[str, Any]) -> bool:
    return record.get("format") == FORMAT and isinstance(record.get("version"), int) and record["version"] > VERSION


def _stored(path: Path) -> list[dict[str, Any]]:
    if path not in UNSAVED and not os.path.exists(path):  # unlike Path.exists, it is false in a home that is unreadable
        return []
    record = UNSAVED.get(path) or read_json(path)
    if _is_newer(record):
        warnings.warn(f"{path} is ignored, as its version was {record['version']}: upgrade specforce", stacklevel=3)
        return []
    check_format(path, record, FORMAT, VERSION)
    latest = {name: value for name, value in record.items() if name not in ("format", "version", "earlier")}
    return [*record.get("earlier", []), latest]


def _tiles(name: str, values: dict[str, Any]) -> Any:
    """Parse a record's tiles. Only those that the tuner tries are known to compile, but `job_cost` may be any."""
    from ..triton_kernels.attention import plan

    defaults = [size for pair in (plan.PORTABLE, *plan.HALF_PRECISION.values()) for size in pair]
    known: Any = plan.FOR_HOPPER
    if "row" in name:
        known = plan.FOR_FEW + plan.FOR_MANY + defaults
    elif name == "int8_tiles" and "rows" in values:
        known = [tiles for own in plan.FOR_INT8.values() for tiles in own]
    found = type(known[0])(**values)
    has_whole_numbers = all(isinstance(value, int) and value >= 0 for value in found)
    if not has_whole_numbers or found[:-1] not in [tiles[:-1] for tiles in known]:
        raise ValueError(f"{name} must be tiles that `specforce tune` tries; got {values}")
    return found


def _outcome(result: dict[str, Any]) -> tuple[str, str]:
    match result:
        case {"kernel": str(kernel), "options": dict(), "outcome": str(outcome), "detail": str(), "us": dict(times)}:
            if all(rows.isdecimal() and time > 0 for rows, time in times.items()):
                return kernel, outcome
    raise ValueError("each result must have a kernel, options, an outcome, a detail and positive times by rows")


@dataclass(frozen=True)
class Tuning:
    """The kernels' settings for one GPU. The defaults are estimates from compiler output and published rates."""

    sms: int = 1

    # The portable kernel's tiles and job cost in half precision. None takes the defaults for the GPU's architecture.
    few_row_tiles: "Tiles | None" = None
    many_row_tiles: "Tiles | None" = None

    # By dtype and head width: the rows per video from which "auto" runs the Hopper kernel, not the portable one.
    hopper_min_rows: Mapping[tuple[torch.dtype, int], int | None] = field(default_factory=dict)
    hopper_tiles: "HopperTiles | None" = None
    int8_tiles: "HopperTiles | Tiles | None" = None  # of this GPU's kernel for an 8-bit cache

    # What "auto" runs for a shape (rows, H, D, keys) that was measured, and its rule for any other.
    attention_table: Mapping[tuple[int, ...], AttentionChoice] = field(default_factory=dict)
    cudnn_min_tiles: float = 96  # 1,024 rows of 12 heads
    cudnn_wins_from: Mapping[int, float] = field(default_factory=dict)  # its measured value, by head width
    cudnn_min_keys: int = 1024

    # A pass on some of a chunk's tokens is padded to a bucket of rows. There are at most twice this many buckets.
    row_buckets: int = 32

    wrong: frozenset[str] = frozenset()  # the kernels that gave wrong results on this GPU

    def problem(self, kernel: str) -> str | None:
        if kernel in self.wrong:
            return "the tuning record says that it is wrong on this GPU; `specforce tune` checks it again"
        return None


@cache
def tuning_for(device: torch.device) -> Tuning:
    """Return the settings for a device, from its tuning record and attention table.

    Of several measurements, the largest shape decides between kernels, and the one with most results among tiles.
    """
    gpu = describe_gpu(device)
    if gpu is None:
        return Tuning()
    name, sms = gpu
    measurements = sorted(read_record(name, sms), key=lambda m: m.shape.work)
    large = [m for m in measurements if m.table and m.shape.keys >= Tuning.cudnn_min_keys]
    tiles: dict[str, Any] = {}
    for measurement in sorted(measurements, key=lambda m: len(m.results)):
        tiles |= measurement.tiles
    measured = {key: choice for m in measurements for key, choice in m.table.items()}
    table = load_table(name)
    is_named = bool(os.environ.get("SPECFORCE_ATTENTION_TABLE"))  # a named table outranks the record; others do not
    # Off Hopper, a shape may have no cuDNN plan (Comfy-Org/ComfyUI#9947). There it must first pass `tune`.
    is_cudnn_trusted = device.type != "cuda" or arch_of(device) == 90
    rules: dict[str, Any] = {} if is_cudnn_trusted else {"cudnn_min_tiles": math.inf}
    return Tuning(
        sms=sms,
        **rules,
        **tiles,
        hopper_min_rows={(m.shape.torch_dtype, m.shape.head_dim): m.choices["hopper_min_rows"] for m in measurements},
        attention_table=measured | table if is_named else table | measured,
        cudnn_wins_from={m.shape.head_dim: _cudnn_wins_from(m.table) for m in large},
        wrong=frozenset(kernel for m in measurements for kernel in m.wrong),
    )


def _cudnn_wins_from(table: Mapping[tuple[int, ...], AttentionChoice]) -> float:
    """Return the least count of tiles from which cuDNN won at every measured one; infinity if there is none."""
    least = math.inf
    for (rows, heads, _, _), choice in sorted(table.items(), reverse=True):
        if choice.backend != "cudnn":
            break
        least = heads * bucket(rows) // BUCKET
    return least


def describe_gpu(device: torch.device) -> tuple[str, int] | None:
    """Return a GPU's name and its count of SMs; None for any other device."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.multi_processor_count
