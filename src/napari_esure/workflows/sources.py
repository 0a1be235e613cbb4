"""Find the image files that a command is given, open them, and match each with its companion.

A companion is another image of the same scene: a second exposure, or a clean reference.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import as_companion
from napari_esure.io.reading import is_folder, is_one_image, list_image_files, open_stack
from napari_esure.settings import to_option_words


@dataclass(frozen=True)
class ReadOptions:
    """How the inputs of a run are read.

    Attributes
    ----------
    axes : str or None
        The order of the axes, such as "TZYX", in place of what the files say.
    image : str or None
        Which image to take from a file that holds several.
    as_stack : bool
        Whether a folder is one stack, and not a batch of separate images.
    """

    axes: str | None = None
    image: str | None = None
    as_stack: bool = False

    def as_options(self) -> list[str]:
        """Return the command-line options that ask for the same."""
        return to_option_words({"axes": self.axes, "image": self.image, "as-stack": self.as_stack})

    def open(self, path: Path) -> Stack:
        """Open an input."""
        return open_stack(path, axes=self.axes, image=self.image)

    def open_companion(self, path: Path | None, like: Stack, role: str = "second exposure") -> Stack | None:
        """Open the companion of the input `like`, if it has one. `role` is what an error calls it.

        From a file of several images, the same one is taken as for the input.
        """
        if path is None:
            return None
        stack = open_stack(path)
        if stack.images:  # the file holds several images
            stack = open_stack(path, image=self.image)
        return as_companion(stack, like, role)

    def is_batch(self, inputs: Sequence[Path]) -> bool:
        """Return whether the inputs are several paths, or a folder of separate images."""
        return len(inputs) > 1 or (is_folder(inputs[0]) and not self.as_stack and not is_one_image(inputs[0]))

    def expand(self, inputs: Sequence[Path]) -> list[Path]:
        """Return the path of each image, once.

        A folder stands for its image files, unless it is read as one stack, as DICOM slices always are.
        """
        for path in inputs:
            if not path.exists():
                raise InputError(f"{path} does not exist.")
        files: list[Path] = []
        for path in inputs:
            files += list_image_files(path) if self.is_batch([path]) else [path]
        return list(dict.fromkeys(files))

    def match_companions(self, files: Sequence[Path], given: Path | None, option: str) -> dict[Path, Path]:
        """Return each file's companion in the `given` file or folder: by name, or by order if no name is shared.

        `option` is the command-line option that named `given`, such as "--pair", for the error message.
        """
        if given is None:
            return {}
        companions = self.expand([given])
        shared_names = {companion.name for companion in companions} & {file.name for file in files}
        if self.is_batch([given]) and shared_names:
            return {file: given / file.name for file in files}  # if one is missing, only its file fails
        if len(companions) != len(files):
            raise InputError(f"{option} gives {len(companions)} files for {len(files)} inputs, and their names differ.")
        return dict(zip(files, companions, strict=True))


def list_other_members(stack: Stack) -> set[Path]:
    """Return the further files of an image that is stored in several. They are no inputs of their own."""
    return {member.resolve() for member in stack.files[1:]}
