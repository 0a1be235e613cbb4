"""The guard through which every file is written: no input is ever replaced, and no output is left half written.

A run tells its `Guard` the inputs, and claims each output's name before the work starts, so that a bad name is refused
at once. A claim returns an `Output`, which writes under a hidden temporary name in the same folder, and renames the
file when it is complete. An output may also be a Zarr store, which is a folder.
"""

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

from napari_esure.errors import InputError, describe_error
from napari_esure.io.path_set import PathSet
from napari_esure.io.registry import is_zarr

# The pauses in seconds before each new try, when access is denied. Windows denies it while a virus scanner or OneDrive
# has a new file open, which rarely lasts longer than the sum of these pauses.
RETRY_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

# A temporary name holds the machine and the process that write it, so that other runs can tell when the file is
# abandoned.
_MACHINE_ID = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_TEMPORARY_DIGITS = 12  # random hexadecimal digits, which keep the temporary files of one process apart
_TEMPORARY_NAME = re.compile(rf"\.napari-esure-{_MACHINE_ID}-(?P<pid>\d+)-[0-9a-f]{{{_TEMPORARY_DIGITS}}}\.partial")
_BACKUP_DIGITS = 6  # random hexadecimal digits in the name under which a replaced folder is set aside

# Patterns for the names in a Zarr folder that belong to its image
_ZARR_METADATA = r"\.z\w+|\.DS_Store|zarr\.json"  # of Zarr 2, of macOS's Finder, and of Zarr 3
_ZARR_CHUNK = r"c?[\d.]*"  # such as "0.1" in Zarr 2, and "c" in Zarr 3

_CLAIM_LOCK = threading.Lock()  # the files of a batch are claimed from several threads


class OutputExistsError(InputError):
    """The error for an output's name that is taken by an input, another output, or a file that is to be kept."""


class Guard:
    """The inputs and outputs of one run, which must not collide.

    Parameters
    ----------
    inputs : iterable of Path
        The files and Zarr folders that the run reads.
    overwrite : bool
        Whether an output may replace an existing file. It never replaces an input.
    """

    def __init__(self, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._inputs = PathSet()
        self._outputs = PathSet()
        self.protect(inputs)

    def protect(self, inputs: Iterable[Path]) -> None:
        """Add inputs, which no later claim may replace."""
        for path in inputs:
            self._inputs.add(path, is_container=is_zarr(path))

    def check_not_input(self, path: Path) -> None:
        """Raise an OutputExistsError if the path is an input, or lies inside an input that is a Zarr folder."""
        if self._inputs.covers(path):
            raise OutputExistsError(f"{path} is an input, or a part of one, and inputs are never replaced.")

    def claim(self, path: Path, overwrite: bool | None = None) -> Output:
        """Reserve a name for an output of this run, or raise an InputError if it is taken or cannot be written.

        `overwrite` overrides the guard's own setting for this output.
        """
        output = Output(path, self.overwrite if overwrite is None else overwrite)
        with _CLAIM_LOCK, _explain_os_errors(path):
            self.check_not_input(path)
            output.check_free()
            if self._inputs.has_member_inside(path):
                raise OutputExistsError(f"{path} holds an input, and inputs are never replaced.")
            if self._outputs.covers(path) or self._outputs.has_member_inside(path):
                raise OutputExistsError(f"{path} is named for two outputs, or one of them lies inside the other.")
            if not path.parent.is_dir():
                raise InputError(f"The folder {path.parent} does not exist.")
            _remove_abandoned_once(path.parent.resolve())
            _check_writable(path)
            self._outputs.add(path, is_container=True)
        return output


@dataclass(frozen=True)
class Output:
    """A file name that a `Guard` has granted.

    Attributes
    ----------
    path : Path
        The name that the finished file gets.
    overwrite : bool
        Whether an existing file of that name is replaced.
    on_complete : callable or None
        A function to call with the temporary path of the finished file, just before the file is renamed.
    """

    path: Path
    overwrite: bool
    on_complete: Callable[[Path], None] | None = None

    def check_free(self) -> None:
        """Raise an OutputExistsError unless the name is unused, or the file of that name may be replaced.

        The only folder that may be replaced is a Zarr store that holds nothing but images.
        """
        path = self.path
        if path.is_dir() and not (is_zarr(path) and path.suffix.lower() == ".zarr"):
            raise OutputExistsError(f"{path} is a folder; give a file name.")
        if os.path.lexists(path) and not self.overwrite:
            raise OutputExistsError(f"{path} exists. Choose another name, or use --overwrite.")
        if path.is_dir() and (others := _list_foreign_members(path)):
            raise OutputExistsError(
                f"{path} holds {others[0]} besides an image, so it is not replaced. Choose another name."
            )

    @contextlib.contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary path to write to. It is renamed to `path` on success, and removed after an error."""
        temporary = _make_temporary_name(self.path)
        try:
            with _explain_os_errors(self.path):
                yield temporary
                if temporary.is_file():
                    _retry(lambda: _flush(temporary))
                if self.on_complete is not None:
                    self.on_complete(temporary)
                self._commit(temporary)
        finally:
            _discard(temporary)

    def write_bytes(self, content: bytes) -> None:
        """Write the whole file at once."""
        with self.write_atomically() as temporary:
            temporary.write_bytes(content)

    def _commit(self, temporary: Path) -> None:
        """Give a finished file its name. If that fails, everything is left as it was."""
        self.check_free()  # again, since another run may have been quicker
        if self.overwrite and os.path.lexists(self.path) and (temporary.is_dir() or self.path.is_dir()):
            _replace_folder(temporary, self.path)
        elif self.overwrite or temporary.is_dir():  # the system refuses to rename a folder onto one with contents
            _rename(temporary, self.path)
        else:
            # Renaming would silently replace another run's file. Only one of two runs can create the empty file.
            self.path.touch(exist_ok=False)
            try:
                _rename(temporary, self.path)
            except BaseException:
                _retry(self.path.unlink)
                raise


def _check_writable(path: Path) -> None:
    """Create and remove an empty file beside the path, so that a read-only folder fails before the work."""
    probe = _make_temporary_name(path)
    probe.touch()
    _discard(probe)


def _replace_folder(new: Path, path: Path) -> None:
    """Replace a folder, which no system does in one step: set the old one aside, rename the new, remove the old."""
    # The backup's name does not match `_TEMPORARY_NAME`. So if this run is killed now, no later run takes the old
    # result for an abandoned file and removes it.
    backup = path.with_name(f"{path.name}.replaced-{uuid.uuid4().hex[:_BACKUP_DIGITS]}")
    _rename(path, backup)
    try:
        _rename(new, path)
    except BaseException:
        try:
            _rename(backup, path)
        except OSError as error:
            raise InputError(
                f"{path} cannot be written: {describe_error(error)}. What it held is kept as {backup}."
            ) from error
        raise
    _discard(backup)


def _rename(source: Path, target: Path) -> None:
    _retry(lambda: source.replace(target))


def _discard(path: Path) -> None:
    """Remove what is no longer needed. A failure only wastes disk space, so it is ignored."""
    with contextlib.suppress(OSError):
        _retry(lambda: _remove(path))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _flush(path: Path) -> None:
    """Wait until the file is on the disk, so that a power cut cannot leave its final name on incomplete contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _retry(action: Callable[[], object]) -> None:
    """Call `action`, and try again after each of `RETRY_PAUSES` for as long as access is denied."""
    for pause in RETRY_PAUSES:
        with contextlib.suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()


def _list_foreign_members(folder: Path) -> list[str]:
    """List what a Zarr folder holds besides its metadata, its array's chunks, and its OME image's resolution levels.

    In a plate or a collection, each of the images that it lists is searched in turn.
    """
    import zarr  # slow to import, and most runs do without it

    from napari_esure.io.formats import plate

    own_patterns = [_ZARR_METADATA]
    listed: set[str] = set()  # the paths of a plate's wells, a well's fields, or a collection's images
    with contextlib.suppress(ValueError, LookupError, TypeError):  # with damaged metadata, all else counts as foreign
        root: Any = zarr.open(folder, mode="r")
        images = plate.get_ome_attributes(root).get("multiscales", [])
        if isinstance(root, zarr.Array):
            own_patterns.append(_ZARR_CHUNK)
        else:
            level_paths = [level["path"] for image in images for level in image["datasets"]]
            own_patterns += [re.escape(level_path.partition("/")[0]) for level_path in level_paths]
            listed = set(plate.list_members(root))
    return _list_unlisted(folder, "|".join(own_patterns), listed)


def _list_unlisted(folder: Path, own_names: str, listed: set[str]) -> list[str]:
    """List what is foreign in a folder: all but names that match `own_names`, and the images at the `listed` paths."""
    foreign = []
    for member in sorted(folder.iterdir()):
        prefix = f"{member.name}/"
        below = {path.removeprefix(prefix) for path in listed if path.startswith(prefix)}  # the wells of a row
        if member.name in listed and member.is_dir():
            foreign += [prefix + name for name in _list_foreign_members(member)]
        elif below and member.is_dir():
            foreign += [prefix + name for name in _list_unlisted(member, _ZARR_METADATA, below)]
        elif not re.fullmatch(own_names, member.name):
            foreign.append(member.name)
    return foreign


@contextlib.contextmanager
def _explain_os_errors(path: Path) -> Iterator[None]:
    """Turn the system's errors into InputErrors that name the output, and not its temporary file."""
    try:
        yield
    except FileExistsError as error:
        raise OutputExistsError(f"{path} has just been written by another run.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be written: {describe_error(error)}.") from error


def _make_temporary_name(path: Path) -> Path:
    random_digits = uuid.uuid4().hex[:_TEMPORARY_DIGITS]
    return path.with_name(f".napari-esure-{_MACHINE_ID}-{os.getpid()}-{random_digits}.partial")


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files that killed runs of this machine left in a folder.

    Those of other machines stay, since there is no telling whether their runs are still alive.
    """
    with contextlib.suppress(OSError):  # another run is removing the file, or it belongs to another user
        for path in folder.iterdir():
            match = _TEMPORARY_NAME.fullmatch(path.name)
            if match and not psutil.pid_exists(int(match["pid"])):
                _remove(path)


# A batch claims many names in one folder. With the cache, each folder is searched only once in a process.
_remove_abandoned_once = functools.cache(remove_abandoned)
