"""Spell out the command line that repeats what a widget has done.

A snapshot is an image's layers as they were when the work began. `axes` are those that the user typed, if any.
"""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from napari_esure.errors import InputError
from napari_esure.io import registry
from napari_esure.io.reading import is_folder, open_stack
from napari_esure.plugin.snapshot import Snapshot


def find_file(snapshot: Snapshot, axes: str | None = None) -> Path | None:
    """Return the file that the command line can read in place of a snapshot, or None if there is none.

    A file does not serve if it holds more than the layers do, such as other channels. If the user has typed axes, they
    follow the layer's order, so a file with its axes in another order does not serve either.
    """
    if snapshot.file is None:
        return None
    try:
        layer_shape = snapshot.to_stack().shape
        file_shape = open_stack(snapshot.file).shape
    except InputError:
        return None
    if layer_shape == file_shape or (not axes and sorted(layer_shape) == sorted(file_shape)):
        return snapshot.file
    return None


def choose_path(snapshot: Snapshot, axes: str | None = None) -> Path:
    """Return a snapshot's file, or else a file named after its layer, which the user is to save it as."""
    path = find_file(snapshot, axes) or Path(f"{snapshot.name}.tif")
    return path.absolute()


def begin_command(command: str, sources: Sequence[Snapshot], axes: str | None, suffix: str) -> list[str]:
    """Return the words that name a command, its inputs with their axes, and an output whose name ends with `suffix`."""
    paths = [choose_path(source, axes) for source in sources]
    output_name = f"{registry.strip_suffix(paths[0])}_{suffix}"
    if len(paths) == 1:  # several results go into a folder
        output_name += ".tif"
    words = ["napari-esure", command, *map(str, paths), "-o", str(paths[0].with_name(output_name))]
    if is_folder(paths[0]):
        words.append("--as-stack")
    if axes:
        # The user typed the axes of one layer, but the file of a composite has C too.
        is_composite = len(sources[0].parts) > 1
        words += ["--axes", sources[0].to_stack(axes).axes if is_composite else axes]
    return words


def quote(words: Sequence[str]) -> str:
    """Join the words of a command, quoted for the platform's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def describe_copying(snapshots: Sequence[Snapshot], axes: str | None) -> str:
    """Return what to tell the user who has copied a command that reads these images."""
    if any(find_file(snapshot, axes) is None for snapshot in snapshots):
        return "Copied. No file holds just these layers: save them under the name in the command."
    return "Copied."
