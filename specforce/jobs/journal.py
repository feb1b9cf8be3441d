"""A folder of finished jobs' results, from which an interrupted command resumes."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..utils.description import describe, differences
from ..utils.files import check_format, read_json, write_json

FORMAT = "specforce-journal"
VERSION = 2
OWN_FILE = re.compile(r"[0-9a-f]{24}\.\w+")
# An older journal lacks some settings. IMPLIED ones could have had only one value; UNKNOWN ones are not compared.
IMPLIED = {"decoder": "wan", "attention": "auto", "precision": "native"}
UNKNOWN = ("signs", "weights", "config", "seed", "method", "base")


class Journal:
    """A folder of JSON results by key. Opening one raises if its work was done under other `settings`."""

    def __init__(self, folder: Path, settings: dict[str, Any], implied: dict[str, Any] = IMPLIED) -> None:
        self.folder = folder
        header = folder / "settings.json"
        settings = json.loads(json.dumps(settings, default=str))
        stored = read_json(header) if header.exists() else None
        if stored is not None:
            check_format(header, stored, FORMAT, VERSION)
        if stored is not None and self._files():
            self.version = int(stored["version"])
            self._check_settings(stored.get("settings"), settings, implied)
        else:
            self.version = VERSION
            folder.mkdir(parents=True, exist_ok=True)
            write_json(header, {"format": FORMAT, "version": VERSION, "settings": settings})

    def path(self, key: str, suffix: str = ".json") -> Path:
        return self.folder / (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).hexdigest() + suffix)

    def get(self, key: str) -> Any:
        return _read_entry(path)[1] if (path := self.path(key)).exists() else None

    def entries(self) -> dict[str, Any]:
        return dict(_read_entry(path) for path in self._files() if path.suffix == ".json")

    def put(self, key: str, value: Any) -> Any:
        write_json(self.path(key), {"key": key, "value": value})
        return value

    def remove(self) -> None:
        """Delete the journal's own files, and the folder too if nothing else is in it."""
        for path in (*self._files(), self.folder / "settings.json"):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if OWN_FILE.fullmatch(path.name)]

    def _check_settings(self, stored: Any, settings: dict[str, Any], implied: dict[str, Any]) -> None:
        if not isinstance(stored, dict):
            raise ValueError(f"{self.folder / 'settings.json'} has lost its settings; remove {self.folder}")
        stored = {name: value for name, value in implied.items() if name in settings} | stored
        settings = {name: value for name, value in settings.items() if name in stored or name not in UNKNOWN}
        if changes := differences(describe("", stored), describe("", settings), "{} was {} and is now {}"):
            cure = "remove it, or choose another output"
            raise ValueError(f"{self.folder} holds work under other settings ({changes}); {cure}")


def begun_with(folder: Path) -> dict[str, Any]:
    """Return the settings of the work in a journal's folder, or an empty dict if it holds no work."""
    header = folder / "settings.json"
    if not (header.is_file() and any(OWN_FILE.fullmatch(path.name) for path in folder.iterdir())):
        return {}
    settings = read_json(header).get("settings")
    return settings if isinstance(settings, dict) else {}


def _read_entry(path: Path) -> tuple[str, Any]:
    entry = read_json(path)
    if not isinstance(entry.get("key"), str) or "value" not in entry:
        raise ValueError(f"{path} must have a key and a value; remove it, and its work is done again")
    return entry["key"], entry["value"]
