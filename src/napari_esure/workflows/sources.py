"""The files that a run reads, and how it reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import as_companion
from napari_esure.io.reading import image_files, is_folder, is_one_image, open_stack
from napari_esure.settings import option_words


@dataclass(frozen=True)
class ReadOptions:
    axes: str | None = None
    image: str | None = None
    as_stack: bool = False

    def options(self) -> list[str]:
        """Return the command-line options that give it."""
        return option_words({"axes": self.axes, "image": self.image, "as-stack": self.as_stack})

    def open(self, path: Path) -> Stack:
        return open_stack(path, axes=self.axes, image=self.image)

    def companion(self, path: Path | None, like: Stack, role: str = "second exposure") -> Stack | None:
        """In a file of several images, the one that is chosen for the input."""
        if path is None:
            return None
        other = open_stack(path)
        return as_companion(open_stack(path, image=self.image) if other.images else other, like, role)

    def is_batch(self, inputs: Sequence[Path]) -> bool:
        return len(inputs) > 1 or (is_folder(inputs[0]) and not self.as_stack and not is_one_image(inputs[0]))

    def expand(self, inputs: Sequence[Path]) -> list[Path]:
        """A folder stands for its image files, unless it is read as one stack, as DICOM slices always are."""
        for path in inputs:
            if not path.exists():
                raise InputError(f"{path} does not exist.")
        lists = [image_files(path) if self.is_batch([path]) else [path] for path in inputs]
        return list(dict.fromkeys(path for paths in lists for path in paths))

    def matched(self, files: Sequence[Path], given: Path | None, option: str) -> dict[Path, Path]:
        """Each file's companion: by name, or by order if no name is shared."""
        if given is None:
            return {}
        others = self.expand([given])
        if self.is_batch([given]) and {other.name for other in others} & {file.name for file in files}:
            return {file: given / file.name for file in files}  # one that is missing fails alone
        if len(others) != len(files):
            raise InputError(f"{option} gives {len(others)} files for {len(files)} inputs, and their names differ.")
        return dict(zip(files, others, strict=True))


def other_members(stack: Stack) -> set[Path]:
    """Return the further files of an image that has several, which are no inputs of their own."""
    return {member.resolve() for member in stack.files[1:]}
