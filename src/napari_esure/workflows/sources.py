"""Find the image files that a command is given, and open them.

A companion is another image of the same scene: a second exposure, or a clean reference.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import as_companion
from napari_esure.io.positions import Position, Selection
from napari_esure.io.reading import find_image_files, is_folder, is_one_image, list_positions, open_image
from napari_esure.settings import to_option_words
from napari_esure.workflows.tree import walk_folders

ALL_IMAGES = "all"  # the value of --image that takes every position


class Address(NamedTuple):
    """Where an image is: its file, and its position there. Without a position it is the one that `ReadOptions` name."""

    file: Path
    position: Position | None = None


@dataclass(frozen=True)
class ReadOptions:
    """How the inputs of a run are read.

    Attributes
    ----------
    axes : str or None
        The order of the axes, such as "TZYX", in place of what the files say.
    image : str or None
        Which image to take from a file that holds several, or "all" for every position.
    as_stack : bool
        Whether a folder is one stack, and not a batch of separate images.
    recursive : bool
        Whether the subfolders of a folder are inputs too.
    """

    axes: str | None = None
    image: str | None = None
    as_stack: bool = False
    recursive: bool = False

    @property
    def asks_for_all(self) -> bool:
        """Whether the user asked for every position."""
        return self.image == ALL_IMAGES

    @property
    def named_image(self) -> str | None:
        """The name or number of the one image that the user asked for, if any."""
        return None if self.asks_for_all else self.image

    def as_options(self) -> list[str]:
        """Return the command-line options that decide how an image is read, and not merely which ones are."""
        return to_option_words({"axes": self.axes, "image": self.named_image, "as-stack": self.as_stack})

    def open(self, path: Path, position: Position | None = None) -> Stack:
        """Open an input, or one of its positions."""
        return open_image(path, position or self.named_image, self.axes)

    def open_companion(
        self, path: Path | None, like: Stack, role: str = "second exposure", position: Position | None = None
    ) -> Stack | None:
        """Open the companion of the input `like`, if it has one. `role` is what an error calls it.

        From a file of several images, the given `position` is taken, or else the same image as for the input.
        """
        if path is None:
            return None
        stack = open_image(path, position)
        if stack.images:  # the file holds several images
            stack = open_image(path, self.named_image)
        return as_companion(stack, like, role)

    def list_positions(self, path: Path, *, is_alone: bool) -> Selection:
        """List the positions of an input. If it `is_alone`, they include those in other files of its set."""
        return list_positions(path, was_asked=self.asks_for_all, whole_set=is_alone)

    def has_many_files(self, inputs: Sequence[Path]) -> bool:
        """Return whether the inputs are several paths, a folder of separate images, or a tree of folders."""
        if len(inputs) > 1:
            return True
        return is_folder(inputs[0]) and (self.recursive or not self._is_one_stack(inputs[0]))

    def expand(self, inputs: Sequence[Path]) -> list[Path]:
        """Return the path of each image file, once."""
        return list(self.find_files(inputs))

    def find_files(self, inputs: Sequence[Path], ignored: Collection[Path] = ()) -> dict[Path, PurePosixPath]:
        """Return the path of each image file, with its path relative to the root of the batch.

        A folder stands for its image files, unless it is read as one stack, as DICOM slices always are. Of several
        trees of folders, each keeps its own name. The `ignored` subfolders are not searched.
        """
        files: dict[Path, PurePosixPath] = {}
        for path in inputs:
            if not os.path.lexists(path):
                raise InputError(f"{path} does not exist.")
            if not is_folder(path):
                files.setdefault(path, PurePosixPath(path.name))
                continue
            own_name = PurePosixPath(Path(os.path.normpath(path.absolute())).name)  # also of "." and ".."
            prefix = own_name if self.recursive and len(inputs) > 1 else PurePosixPath()
            for file in self._search(path, ignored):
                relative = own_name if file == path else prefix / file.relative_to(path).as_posix()
                files.setdefault(file, relative)
        return files

    def find_unread_subfolder(self, path: Path, ignored: Collection[Path] = ()) -> Path | None:
        """Return a subfolder of an input that holds images and is not searched, or None if there is none."""
        if self.recursive or not is_folder(path):
            return None
        try:
            return next((each for each in walk_folders(path, ignored) if each != path and find_image_files(each)), None)
        except PermissionError:  # a subfolder that the user did not ask for is no reason to fail
            return None

    def _search(self, root: Path, ignored: Collection[Path]) -> list[Path]:
        """Return the images of a folder, or raise an InputError if it has none."""
        found: list[Path] = []
        for folder in walk_folders(root, ignored) if self.recursive else [root]:
            files = find_image_files(folder)
            found += [folder] if files and self._is_one_stack(folder) else files
        if not found:
            advice = " Its subfolders do, and --recursive takes them." if self.find_unread_subfolder(root) else ""
            raise InputError(f"{root} holds no image files.{advice}")
        return found

    def _is_one_stack(self, folder: Path) -> bool:
        return self.as_stack or is_one_image(folder)
