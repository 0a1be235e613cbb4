"""What the files in an output folder were made from, so that a batch can go on where it stopped."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from napari_esure.io.guard import Guard, Output
from napari_esure.io.reading import is_folder

NAME = ".napari-esure"
KEY_DIGITS = 20  # hexadecimal; keys are file names, and Windows allows a whole path only 260 characters
Entry: TypeAlias = dict[str, Any]


def key_of(facts: object) -> str:
    """Return a short checksum of plain JSON values.

    Callers spell out their keys, and leave out what is at its default. So neither renaming a class nor adding a
    setting makes a half-finished batch start again.
    """
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:KEY_DIGITS]


def digest(path: Path) -> str:
    """Return a checksum of a file or a Zarr folder. Sizes and dates miss edits, and change with a mere copy."""
    if path.is_dir():
        parts = (part for part in path.rglob("*") if part.is_file() and part.name != ".DS_Store")
        return key_of({part.relative_to(path).as_posix(): digest(part) for part in parts})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contents(inputs: Iterable[Path]) -> str:
    """Return a checksum of the names and contents of files. A folder that is read as a stack counts by its members."""
    return key_of([[path.name, digest(path)] for path in inputs if not is_folder(path)])


def stamp(inputs: Iterable[Path]) -> object:
    """Return what changes when a file is written or replaced. Within one run, it shows that a checksum still holds."""
    parts = (part for path in inputs for part in [path, *(sorted(path.rglob("*")) if path.is_dir() else [])])
    statuses = (part.stat() for part in parts if part.is_file())
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


class Journal:
    """An entry is a small file of its own, so that any number of runs, on any machines, can share the journal."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / NAME

    def note_when_written(self, output: Output, key: str, facts: Entry) -> Output:
        """The entry is written before the file gets its name, so that no kill can leave the file without one."""

        def note(finished: Path) -> None:
            entry = {"name": output.path.name, "digest": digest(finished), **facts}
            Guard(overwrite=True).claim(self.path / f"{key}.json").write_bytes(json.dumps(entry).encode())

        return replace(output, on_whole=note)

    def find(self, key: str) -> Entry | None:
        """Return an entry, if its file is still the one that was noted."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged, so not done
            entry: Entry = json.loads((self.path / f"{key}.json").read_bytes())
            return entry if digest(self.folder / entry["name"]) == entry["digest"] else None
        return None

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        return filter(None, (self.find(path.stem) for path in sorted(self.path.glob(f"{prefix}*.json"))))
