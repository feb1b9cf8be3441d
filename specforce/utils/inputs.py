"""No output overwrites a file that was read for it. Every reader of users' files calls `note_read`."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

Watcher = Callable[[Path], object]
_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


def note_read(path: str | os.PathLike[str]) -> None:
    for watcher in _watchers.get():
        watcher(Path(path).absolute())


@contextmanager
def watching_reads(watcher: Watcher) -> Iterator[None]:
    """Within the block, call `watcher` with each file before it is read."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def refusing(outputs: Iterable[Path]) -> Watcher:
    """Return a watcher that raises for a file which is one of these outputs, under any name or link."""
    existing = {_identity(output): output for output in outputs if output.is_file()}

    def check(file: Path) -> None:
        if existing and file.is_file() and (output := existing.get(_identity(file))):
            raise ValueError(f"the output {output} would overwrite an input, {file}; choose another")

    return check


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino
