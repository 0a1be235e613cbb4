"""Record what each file in an output folder was made from, so that a batch can go on where it stopped.

The journal is a hidden folder inside the output folder. Each entry is named by a key, which is a checksum of the input
and the options. It holds the name and the checksum of the file that was made, so a file that has changed since does
not count as done.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from napari_esure.io.guard import Guard, Output
from napari_esure.io.reading import is_folder

NAME = ".napari-esure"  # the name of the journal's folder
KEY_DIGITS = 20  # hexadecimal digits; few, since a key is a file name and Windows limits a path to 260 characters

Entry: TypeAlias = dict[str, Any]


def make_key(facts: object) -> str:
    """Return a short checksum of plain JSON values.

    Callers name each fact with a literal string, and leave out options that have their default. So neither renaming a
    class nor adding a setting makes a half-finished batch start again.
    """
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:KEY_DIGITS]


def hash_file(path: Path) -> str:
    """Return a checksum of the contents of a file or a Zarr folder.

    Sizes and dates would be quicker to compare, but they can miss an edit, and a mere copy changes the dates.
    """
    if path.is_dir():
        parts = (part for part in path.rglob("*") if part.is_file() and part.name != ".DS_Store")
        return make_key({part.relative_to(path).as_posix(): hash_file(part) for part in parts})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_inputs(inputs: Iterable[Path]) -> str:
    """Return a checksum of the names and contents of files. A folder that is read as a stack counts by its members."""
    return make_key([[path.name, hash_file(path)] for path in inputs if not is_folder(path)])


def read_stamp(inputs: Iterable[Path]) -> tuple[tuple[int, int, int, int], ...]:
    """Return the inodes, sizes and dates of some files, which change when one is written or replaced.

    Within one run, an equal stamp shows cheaply that a checksum still holds.
    """
    stamp = []
    for path in inputs:
        parts = sorted(path.rglob("*")) if path.is_dir() else [path]
        for part in parts:
            if part.is_file():
                status = part.stat()
                stamp.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(stamp)


def _hash_dates(path: Path) -> str:
    """Return a checksum of the sizes and modification dates of a file or a Zarr folder. Renaming keeps it."""
    return make_key([(size, modified) for _, size, modified, _ in read_stamp([path])])


class Journal:
    """The journal of one output folder.

    Each entry is a small JSON file of its own, so that any number of runs, on any machines, can share the journal.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / NAME

    def note_when_written(self, output: Output, key: str, facts: Entry) -> Output:
        """Return the output with a callback that makes its entry under `key`, with some `facts`, once it is complete.

        An output is written under a temporary name, and then renamed. The entry is made in between, so that no
        interruption can leave a finished file without an entry.
        """

        def note(finished: Path) -> None:
            name = output.path.relative_to(self.folder).as_posix()
            entry = {"name": name, "digest": hash_file(finished), "dates": _hash_dates(finished), **facts}
            Guard(overwrite=True).claim(self.path / f"{key}.json").write_bytes(json.dumps(entry).encode())

        return replace(output, on_complete=note)

    def find(self, key: str) -> Entry | None:
        """Return an entry, if its file is still the one that was noted."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged, so not done
            entry: Entry = json.loads((self.path / f"{key}.json").read_bytes())
            return entry if hash_file(self.folder / entry["name"]) == entry["digest"] else None
        return None

    def list_results(self, names: Collection[str] | None = None) -> dict[str, list[str]]:
        """Return the keys of the images in each result that is in the folder now, or in those with these `names`.

        This is for the summary, which every run makes of all results. So that it need not read them all, a result
        counts as unchanged if its size and date are.
        """
        results: dict[str, list[str]] = {}
        # A result that was replaced has several entries, of which the newest is tried first.
        for path in sorted(self.path.glob("*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # gone or damaged
                entry: Entry = json.loads(path.read_bytes())
                name = entry["name"]
                is_result = "trained_on" not in entry and not name.startswith(f"{NAME}/")  # no model, and no part
                if not is_result or name in results or (names is not None and name not in names):
                    continue
                if entry.get("dates") == _hash_dates(self.folder / name) or self.find(path.stem):
                    results[name] = list(entry.get("jobs", [path.stem]))
        return results

    def find_all(self, prefix: str) -> Iterator[Entry]:
        """Yield each entry whose key begins with `prefix`, if its file is still the one that was noted."""
        for path in sorted(self.path.glob(f"{prefix}*.json")):
            entry = self.find(path.stem)
            if entry is not None:
                yield entry
