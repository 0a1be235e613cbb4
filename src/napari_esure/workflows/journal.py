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
Entry: TypeAlias = dict[str, Any]


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def digest(path: Path) -> str:
    """Of a file's contents, or a Zarr folder's. Sizes and dates miss edits, and change with a mere copy."""
    if path.is_dir():
        parts = sorted(part for part in path.rglob("*") if part.is_file() and part.name != ".DS_Store")
        return key_of(*((part.relative_to(path).as_posix(), digest(part)) for part in parts))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contents(inputs: Iterable[Path]) -> str:
    """A folder that is read as a stack is there in its members."""
    return key_of(*((path.name, digest(path)) for path in inputs if not is_folder(path)))


class Journal:
    """An entry is a small file of its own, so that any number of runs, on any machines, can share the journal."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / NAME

    def noting(self, output: Output, key: str, **facts: Any) -> Output:
        """The entry is written before the file gets its name, so that no kill can leave the file without one."""

        def note(finished: Path) -> None:
            entry = {"name": output.path.name, "digest": digest(finished), **facts}
            Guard(overwrite=True).claim(self.path / f"{key}.json").write_bytes(json.dumps(entry).encode())

        return replace(output, on_whole=note)

    def find(self, key: str) -> Entry | None:
        """Only while the file is still the one that was noted."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged, so not done
            entry: Entry = json.loads((self.path / f"{key}.json").read_bytes())
            return entry if digest(self.folder / entry["name"]) == entry["digest"] else None
        return None

    def starting_with(self, prefix: str) -> Iterator[Entry]:
        return filter(None, (self.find(path.stem) for path in sorted(self.path.glob(f"{prefix}*.json"))))
