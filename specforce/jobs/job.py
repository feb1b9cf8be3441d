"""One video to make: its prompts, its seed and its name."""

import hashlib
import re
import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MAX_NAME_BYTES = 220


class Job(NamedTuple):
    prompts: dict[int, str]  # by latent frame
    seed: int
    name: str  # the first prompt, and how many videos before had it in any letter case

    @property
    def key(self) -> str:
        return repr(self)

    def text_at(self, frame: int) -> str:
        return self.prompts[max(start for start in self.prompts if start <= frame)]


def make_jobs(
    videos: Sequence[Sequence[str]],
    seed: int,
    frames: int | None,
    chunk: int,
    switches: Sequence[int] | None = None,
    lead: int = 0,
) -> list[Job]:
    """Video i gets `seed + i`. Its prompts switch at the given latent frames, or else share its chunks evenly.

    The whole chunks start after `lead` frames.
    """
    jobs = []
    seen = Counter[str]()
    for i, prompts in enumerate(videos):
        if switches is not None and len(prompts) > 1:
            starts = [0, *switches]
        else:
            chunks = (frames or 0) // chunk
            firsts = [chunks * k // len(prompts) for k in range(len(prompts))]
            starts = [first and lead + first * chunk for first in firsts]
        if len(starts) != len(prompts) or starts != sorted(set(starts)) or (frames and starts[-1] >= frames):
            need = f"{len(prompts) - 1} rising switch points, each in a chunk of its own before the end"
            raise ValueError(f"the {len(prompts)} prompts of video {i + 1} need {need}; got latent frames {starts[1:]}")
        stem = file_stem(prompts[0])
        jobs.append(Job(dict(zip(starts, prompts, strict=True)), seed + i, f"{stem}-{seen[stem.casefold()]}"))
        seen[stem.casefold()] += 1
    return jobs


def vbench_names(jobs: Sequence[Job], ignores_case: bool) -> dict[str, str]:
    """By each job's key: its first prompt, and how many videos before had exactly that one.

    On a disk that ignores case, a prompt that it would take for an earlier one gets a hash as well.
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
    """The text itself if every system takes it in a file name. Otherwise what is left of it, and a hash."""
    plain = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]', "_", text).lstrip(".- ")
    encoding = sys.getfilesystemencoding()
    safe = plain.encode(encoding, "replace").decode(encoding).replace("?", "_").encode()
    if safe.decode() == text and 0 < len(safe) <= most:
        return text
    return f"{safe[: most - 9].decode(errors='ignore')}_{digest(text)[:8]}"


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
