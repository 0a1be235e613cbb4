"""The one way to a file that is written: no input is replaced, and an output is whole or absent."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from napari_esure.errors import InputError, cause
from napari_esure.io.registry import is_zarr

RETRY_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # seconds; a scan of a new file rarely takes longer than their sum
# Unfinished files name the machine and the process that write them, so that others can tell when they are abandoned.
_MACHINE = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_UNFINISHED = re.compile(rf"\.napari-esure-{_MACHINE}-(\d+)-[0-9a-f]{{12}}\.partial")
_CLAIMING = threading.Lock()  # the files of a batch are made side by side


class OutputExistsError(InputError):
    """The name belongs to another file."""


class Guard:
    """What one run reads and writes. Each output is claimed, after the inputs are known and before the work."""

    def __init__(self, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._inputs, self._outputs = _Places(), _Places()
        self.protect(inputs)

    def protect(self, inputs: Iterable[Path]) -> None:
        for path in inputs:
            self._inputs.add(path, is_container=is_zarr(path))

    def check_place(self, path: Path) -> None:
        if self._inputs.holds(path):
            raise OutputExistsError(f"{path} is an input, or a part of one, and inputs are never replaced.")

    def claim(self, path: Path, overwrite: bool | None = None) -> Output:
        output = Output(path, self.overwrite if overwrite is None else overwrite)
        with _CLAIMING, _explained(path):
            self.check_place(path)
            output.check_free()
            if self._inputs.lie_in(path):
                raise OutputExistsError(f"{path} holds an input, and inputs are never replaced.")
            if self._outputs.holds(path) or self._outputs.lie_in(path):
                raise OutputExistsError(f"{path} is named for two outputs, or one of them lies inside the other.")
            if not path.parent.is_dir():
                raise InputError(f"The folder {path.parent} does not exist.")
            _remove_abandoned_once(path.parent.resolve())
            (trial := _unfinished(path)).touch()
            _discard(trial)
            self._outputs.add(path, is_container=True)
        return output


@dataclass(frozen=True)
class Output:
    """A claimed name. `on_whole` is shown the finished file just before it gets that name."""

    path: Path
    overwrite: bool
    on_whole: Callable[[Path], None] | None = None

    def check_free(self) -> None:
        path = self.path
        if path.is_dir() and not (is_zarr(path) and path.suffix.lower() == ".zarr"):
            raise OutputExistsError(f"{path} is a folder; give a file name.")
        if os.path.lexists(path) and not self.overwrite:
            raise OutputExistsError(f"{path} exists. Choose another name, or use --overwrite.")
        if path.is_dir() and (others := _besides_an_image(path)):
            raise OutputExistsError(
                f"{path} holds {others[0]} besides an image, so it is not replaced. Choose another name."
            )

    @contextlib.contextmanager
    def whole_or_absent(self) -> Iterator[Path]:
        """A hidden name to write to, which becomes `path` if all goes well."""
        temporary = _unfinished(self.path)
        try:
            with _explained(self.path):
                yield temporary
                if temporary.is_file():
                    _retry(lambda: _flush(temporary))
                if self.on_whole is not None:
                    self.on_whole(temporary)
                self._place(temporary)
        finally:
            _discard(temporary)

    def write_bytes(self, content: bytes) -> None:
        with self.whole_or_absent() as temporary:
            temporary.write_bytes(content)

    def _place(self, temporary: Path) -> None:
        """Give a finished file its name. If that fails, everything is left as it was."""
        self.check_free()  # again, since another run may have been quicker
        if self.overwrite and os.path.lexists(self.path) and (temporary.is_dir() or self.path.is_dir()):
            _swap(temporary, self.path)
        elif self.overwrite or temporary.is_dir():  # a folder is never renamed onto another
            _rename(temporary, self.path)
        else:
            self.path.touch(exist_ok=False)  # only one of two runs can
            try:
                _rename(temporary, self.path)
            except BaseException:
                _retry(self.path.unlink)
                raise


def _swap(new: Path, path: Path) -> None:
    """Replace a folder, which no system does in one step."""
    # The name is not that of an unfinished file, so if the run is killed now, no later one removes the old result.
    old = path.with_name(f"{path.name}.replaced-{uuid.uuid4().hex[:6]}")
    _rename(path, old)
    try:
        _rename(new, path)
    except BaseException:
        try:
            _rename(old, path)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {cause(error)}. What it held is kept as {old}.") from error
        raise
    _discard(old)


def _rename(source: Path, target: Path) -> None:
    _retry(lambda: source.replace(target))


def _discard(path: Path) -> None:
    """Remove what is no longer needed. If that is denied, it costs only space, so the run goes on."""
    with contextlib.suppress(OSError):
        _retry(lambda: _remove(path))


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _retry(action: Callable[[], object]) -> None:
    """Try again for a moment. Windows denies access while a virus scanner or OneDrive has a new file open."""
    for pause in RETRY_PAUSES:
        with contextlib.suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()


def _besides_an_image(folder: Path) -> list[str]:
    """The members of a Zarr folder that are not its array's chunks, or its OME image's levels."""
    import zarr  # slow to import, and most runs do without it

    own = r"\.z\w+|\.DS_Store|zarr\.json"
    with contextlib.suppress(ValueError, LookupError, TypeError):  # without sound metadata, nothing is its own
        root: Any = zarr.open(folder, mode="r")
        images = root.attrs.get("ome", root.attrs).get("multiscales", [])
        levels = (re.escape(level["path"].partition("/")[0]) for image in images for level in image["datasets"])
        own = "|".join([own, *([r"c?[\d.]*"] if isinstance(root, zarr.Array) else levels)])
    return sorted(part.name for part in folder.iterdir() if not re.fullmatch(own, part.name))


class _Places:
    """Files and folders, recognised under any name that a link or a file system's case gives them."""

    def __init__(self) -> None:
        self._own: set[object] = set()
        self._containers: set[object] = set()
        self._parents: set[object] = set()

    def add(self, path: Path, is_container: bool) -> None:
        self._own |= (names := _names(path))
        self._containers |= names if is_container else set()
        self._parents |= _parents(path)

    def holds(self, path: Path) -> bool:
        return bool(_names(path) & self._own or _parents(path) & self._containers)

    def lie_in(self, path: Path) -> bool:
        return bool(_names(path) & self._parents)


def _names(path: Path) -> set[object]:
    try:
        status = path.stat()
    except OSError:
        return {os.path.realpath(path).casefold()}
    return {os.path.realpath(path), (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)}


def _parents(path: Path) -> set[object]:
    """Of the name, and of what it links to."""
    ways = {Path(os.path.realpath(path)), Path(os.path.realpath(path.parent), "name")}
    return {name for parent in {parent for way in ways for parent in way.parents} for name in _names(parent)}


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise OutputExistsError(f"{path} has just been written by another run.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be written: {cause(error)}.") from error


def _unfinished(path: Path) -> Path:
    return path.with_name(f".napari-esure-{_MACHINE}-{os.getpid()}-{uuid.uuid4().hex[:12]}.partial")


def remove_abandoned(folder: Path) -> None:
    """What killed runs left unfinished. Whether another machine's runs still live cannot be known here."""
    with contextlib.suppress(OSError):  # another run is removing it, or it is another user's
        for path in folder.iterdir():
            if (owner := _UNFINISHED.fullmatch(path.name)) and not psutil.pid_exists(int(owner[1])):
                _remove(path)


_remove_abandoned_once = functools.cache(remove_abandoned)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
