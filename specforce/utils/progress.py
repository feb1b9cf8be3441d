"""A progress bar on stderr."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
WORTH_TELLING = 20  # seconds


def tracked(items: Iterable[Item], total: int | None, label: str, unit: str) -> Iterator[Item]:
    """Yield the items under a progress bar. A log gets one line with the time left instead. Only rank 0 prints."""
    from tqdm import tqdm  # late, as the ops must import without it

    speaks = os.environ.get("RANK", "0") == "0"
    began = time.perf_counter()
    untold = speaks and total is not None and not sys.stderr.isatty()
    for done, item in enumerate(tqdm(items, label, total, leave=False, unit=unit, disable=None if speaks else True), 1):
        yield item
        if untold and total and (spent := time.perf_counter() - began) > 3:
            untold = False
            left = spent / done * (total - done)
            if left > WORTH_TELLING:
                print(f"{label}: about {tqdm.format_interval(left)} more", file=sys.stderr, flush=True)
