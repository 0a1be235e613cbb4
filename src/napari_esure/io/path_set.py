"""Telling whether two paths are the same file, or one lies inside the other, however they are spelt.

`guard.py` uses this to keep an output from replacing an input. Comparing the text of paths would not do: links, and
file systems that ignore case, give one file several names.
"""

import os
from pathlib import Path


class PathSet:
    """A set of files and folders, which are recognised under any of their names. They need not exist yet."""

    def __init__(self) -> None:
        # Each set holds identities, as `_identify` gives them.
        self._members: set[object] = set()  # every path that was added
        self._containers: set[object] = set()  # the members whose contents belong to the set too
        self._ancestors: set[object] = set()  # the folders above the members

    def add(self, path: Path, *, is_container: bool) -> None:
        """Add a path. If it is a container, such as a Zarr folder, everything inside it belongs to the set too."""
        identities = _identify(path)
        self._members |= identities
        if is_container:
            self._containers |= identities
        self._ancestors |= _identify_ancestors(path)

    def covers(self, path: Path) -> bool:
        """Tell whether the path is a member, or lies inside a member that is a container."""
        return bool(_identify(path) & self._members or _identify_ancestors(path) & self._containers)

    def has_member_inside(self, path: Path) -> bool:
        """Tell whether the path is a folder that holds a member, at any depth."""
        return bool(_identify(path) & self._ancestors)


def _identify(path: Path) -> set[object]:
    """Return the identities of a path: its real path, and the pair of its device and inode numbers.

    Two paths that have any identity in common name the same file.
    """
    return _identify_real(os.path.realpath(path))


def _identify_real(real_path: str) -> set[object]:
    """Return the identities of a path that has no links in it."""
    try:
        status = Path(real_path).stat()
    except OSError:  # it does not exist yet, and its file system may ignore case
        return {real_path.casefold()}
    if not status.st_ino:  # some file systems have no inodes
        return {real_path}
    return {real_path, (status.st_dev, status.st_ino)}


def _identify_ancestors(path: Path) -> set[object]:
    """Return the identities of all the folders above a path and, if it is a link, above its target."""
    own_folder = Path(os.path.realpath(path.parent))
    target = Path(os.path.realpath(path))
    identities: set[object] = set()
    for folder in {own_folder, *own_folder.parents, *target.parents}:
        identities |= _identify_real(str(folder))
    return identities
