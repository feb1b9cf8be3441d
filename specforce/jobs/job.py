"""The videos to make: prompts from a file, and each video's prompts, seed and name."""

import csv
import hashlib
import io
import json
import os
import re
import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.files import read_bytes

MAX_BYTES = 64 << 20
MAX_LINES = 1_000_000
MAX_CHARACTERS = 100_000  # per prompt; a text encoder reads only a few thousand
COLUMNS = ("prompt", "prompts", "caption")
LABELS = ("#", "id", "idx", "index", "category", "dimension", "tags", "source", "note", "notes", "comment")
UNNAMED = ("", "unnamed: 0")  # pandas' index column, after saving once and twice
MARKUP = {  # text that would otherwise become part of a prompt
    "a Markdown fence": re.compile(r"^(```|~~~)"),
    "a length in brackets": re.compile(r"(?i)\[\s*\d+(\.\d+)?\s*s\s*#?\s*\]\s*(\||$)"),
}
Entries = Iterator[tuple[str, Any]]  # each video's place in the file, and its text or JSON
MAX_NAME_BYTES = 220


def read_prompts(path: str | os.PathLike[str]) -> list[list[str]]:
    """Read a text, JSON or CSV file of prompts. Return a list per video: its prompts, in the order that they apply."""
    path = Path(path).expanduser()
    data = read_bytes(path, MAX_BYTES)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be text in UTF-8 or UTF-16; byte {error.start} is not") from None
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text or text.count("\n") > MAX_LINES:
        raise ValueError(f"{path} must be text of at most {MAX_LINES:,} lines, with no zero bytes")
    videos = [_prompts(entry, f"{path}, {place}") for place, entry in _entries(text, path)]
    if not videos:
        raise ValueError(f"{path} holds no prompt")
    return videos


def _entries(text: str, path: Path) -> Entries:
    suffix = path.suffix.lower()
    whole = _json(text)
    if isinstance(whole, list | dict):
        entries = whole if isinstance(whole, list) else [whole]
        return ((f"entry {n}", entry) for n, entry in enumerate(entries, 1))
    first = re.search(r"(?m)^(?!# )[ \t]*\S.*", text)  # a column may be named #
    for delimiter in ",;\t":
        if first and set(COLUMNS) & {name.strip('" ') for name in first[0].lower().split(delimiter)}:
            return _rows(text, delimiter, path)
    if suffix in (".csv", ".tsv"):
        raise ValueError(f"{path} must start with a header that names a column prompt or caption")
    lines = [(f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1)]
    lines = [(place, line) for place, line in lines if line and not line.startswith("#")]
    json_start = "" if suffix in (".jsonl", ".json") else r'[{[]\s*"|\[\s*\{|[{[]$'
    return ((place, _json(line) if re.match(json_start, line) else line) for place, line in lines)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _rows(text: str, delimiter: str, path: Path) -> Entries:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (row for row in reader if "".join(row).strip() and not row[0].startswith("# "))
    try:
        header = next(rows)
        for row in rows:
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has more cells than the header; put quotes around text with {delimiter!r}")
            yield f"line {reader.line_num}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def _prompts(entry: Any, place: str) -> list[str]:
    if isinstance(entry, dict):
        entry = {name.strip().lower(): value for name, value in entry.items()}
        if unknown := [name for name in entry if name not in (*COLUMNS, *LABELS, *UNNAMED)]:
            rule = f"the only other fields allowed are {', '.join(LABELS)}; flags set the rest for all videos"
            raise ValueError(f"{place} sets {unknown[0]}, which would be ignored: remove it. {rule.capitalize()}")
        named = [entry[name] for name in COLUMNS if name in entry]
        entry = named[0] if len(named) == 1 else None
    prompts = entry if isinstance(entry, list) else [entry]
    if not (prompts and all(isinstance(text, str) and text.strip() for text in prompts)):
        raise ValueError(f'{place} must hold one prompt, or valid JSON like {{"prompts": ["first", "second"]}}')
    if (longest := max(map(len, prompts))) > MAX_CHARACTERS:
        raise ValueError(f"{place}: a prompt must have at most {MAX_CHARACTERS:,} characters; got {longest:,}")
    prompts = [text.strip() for text in prompts]
    for kind, pattern in MARKUP.items():
        if any(map(pattern.search, prompts)):
            cure = 'remove it. Switches are {"prompts": ["first", "second"]}, with --switch-at'
            raise ValueError(f"{place} has {kind}, which would become part of a prompt: {cure}")
    return prompts


class Job(NamedTuple):
    """One video to generate."""

    prompts: dict[int, str]  # by the latent frame at which each starts
    seed: int
    name: str  # the first prompt, and how many earlier videos had it (ignoring case)

    @property
    def key(self) -> str:
        return repr(self)

    def text_at(self, frame: int) -> str:
        return self.prompts[max(start for start in self.prompts if start <= frame)]


def make_jobs(
    videos: Sequence[Sequence[str]], seed: int, frames: int | None, chunk: int, switches: Any = None, lead: int = 0
) -> list[Job]:
    """Return a job per video, where video i gets `seed + i`.

    switches:  the latent frames at which later prompts start. By default the prompts share the chunks evenly
    lead:      the number of frames before the first whole chunk
    """
    jobs = []
    seen = Counter[str]()
    for i, prompts in enumerate(videos):
        if switches is not None and len(prompts) > 1:
            starts = [0, *switches]
        else:
            chunks = (frames or 0) // chunk
            firsts = [chunks * k // len(prompts) for k in range(len(prompts))]
            starts = [lead + first * chunk if first else 0 for first in firsts]
        if len(starts) != len(prompts) or starts != sorted(set(starts)) or (frames and starts[-1] >= frames):
            need = f"{len(prompts) - 1} rising switch points, each in a chunk of its own before the end"
            raise ValueError(f"the {len(prompts)} prompts of video {i + 1} need {need}; got latent frames {starts[1:]}")
        stem = file_stem(prompts[0])
        jobs.append(Job(dict(zip(starts, prompts, strict=True)), seed + i, f"{stem}-{seen[stem.casefold()]}"))
        seen[stem.casefold()] += 1
    return jobs


def vbench_names(jobs: Sequence[Job], ignores_case: bool) -> dict[str, str]:
    """Return VBench file names by job key: the first prompt, and how many earlier videos had exactly that prompt.

    On a disk that ignores case, a prompt that differs from an earlier one only in case gets a hash as well.
    """
    names = {}
    seen = Counter[str]()
    spellings: dict[str, str] = {}
    for job in jobs:
        stem = file_stem(job.prompts[0])
        if ignores_case and spellings.setdefault(unicodedata.normalize("NFC", stem).casefold(), stem) != stem:
            stem = f"{stem}_{digest(stem)[:8]}"
            warnings.warn(f"this disk ignores letter case, so some videos are named {stem}", stacklevel=1)
        names[job.key] = f"{stem}-{seen[stem]}"
        seen[stem] += 1
    return names


def file_stem(text: str, most: int = MAX_NAME_BYTES) -> str:
    """Return `text` if it is a valid file name on every system, or else a cleaned, shortened form with a hash."""
    plain = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]', "_", text).lstrip(".- ")
    encoding = sys.getfilesystemencoding()
    safe = plain.encode(encoding, "replace").decode(encoding).replace("?", "_").encode()
    if safe.decode() == text and 0 < len(safe) <= most:
        return text
    return f"{safe[: most - 9].decode(errors='ignore')}_{digest(text)[:8]}"


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
