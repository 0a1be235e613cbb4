"""Walk through the subfolders of an input folder."""

from collections.abc import Collection, Iterator
from pathlib import Path

from napari_esure.io.reading import is_folder
from napari_esure.io.series import to_natural_key


def walk_folders(root: Path, ignored: Collection[Path] = ()) -> Iterator[Path]:
    """Yield a folder, and then all folders below it, with "day2" before "day10".

    Hidden folders, Zarr folders and the `ignored` ones are not entered. Links are followed, unless they lead back.
    """
    real_root = root.resolve()
    real_ignored = [path.resolve() for path in ignored if not real_root.is_relative_to(path.resolve())]

    def walk(folder: Path, route: list[Path]) -> Iterator[Path]:
        """Walk below a folder. `route` has the real paths of the folders that led to it, and its own."""
        yield folder
        for child in sorted(folder.iterdir(), key=to_natural_key):
            if child.name.startswith(".") or not is_folder(child):
                continue
            real_child = child.resolve()
            leads_back = any(earlier.is_relative_to(real_child) for earlier in route)
            if not leads_back and not any(real_child.is_relative_to(path) for path in real_ignored):
                yield from walk(child, [*route, real_child])

    return walk(root, [real_root])
