"""Decide in which file the result of each image of a batch goes.

The positions of an input share one result if its format holds several images. Otherwise each is a file of its own, with
the position in its name. All names here are paths from the output folder, with "/" between their parts.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io import registry, writing
from napari_esure.io.gathering import Container, find_container
from napari_esure.workflows import journal
from napari_esure.workflows.input_set import InputImage

PART_KEY_DIGITS = 8  # of an image's key, which keep apart the parts that two runs make for the same result


@dataclass(frozen=True)
class SharedResult:
    """A result that holds all the positions of an input. Until it is complete, each is a part in the journal's folder.

    Attributes
    ----------
    name : str
        Its file.
    container : Container
        How its format holds them.
    """

    name: str
    container: Container

    @property
    def parts_folder(self) -> str:
        """The folder of its parts."""
        return f"{journal.NAME}/{journal.make_key(self.name)}"

    def can_hold(self, like: Stack, dtype: np.dtype[Any]) -> bool:
        """Tell whether it can hold a result with the shape and metadata of `like`, and of this type."""
        return not writing.explain_unsupported(Path(f"part{self.container.part_suffix}"), like, dtype)


@dataclass(frozen=True)
class BatchItem:
    """One image of a batch, and where its result goes.

    Attributes
    ----------
    image : InputImage
        The image.
    names : tuple of str
        The names that its result may have as a file of its own, with the best first.
    shared : SharedResult or None
        The result that it shares with the other positions of its file, if it has no file of its own.
    """

    image: InputImage
    names: tuple[str, ...]
    shared: SharedResult | None = None

    @property
    def address_in_result(self) -> str | None:
        """The value of --image that finds its result in a shared file, or None if it has a file of its own."""
        position = self.image.address.position
        return None if self.shared is None or position is None else self.shared.container.find_address(position)

    def choose_name(self, like: Stack, dtype: np.dtype[Any]) -> str:
        """Return the first of the `names` whose format can hold the result, or raise an InputError.

        `like` is any stack with the result's shape and metadata, and `dtype` is the result's type.
        """
        for name in self.names[:-1]:
            if not writing.explain_unsupported(Path(name), like, dtype):
                return name
        writing.check_format(Path(self.names[-1]), like, dtype)
        return self.names[-1]

    def name_part(self, key: str) -> str:
        """Return the name of its part of the shared result. `key` is the part's in the journal."""
        position = self.image.address.position
        assert self.shared is not None
        assert position is not None
        return f"{self.shared.parts_folder}/{position.label}-{key[:PART_KEY_DIGITS]}{self.shared.container.part_suffix}"


class Namer:
    """The names of a batch's results.

    Parameters
    ----------
    inputs : iterable of PurePosixPath
        The paths of the input files from the root of the batch, which their results mirror.
    given_name : str, optional
        The file name that the user chose for the result of the only input.
    """

    def __init__(self, inputs: Iterable[PurePosixPath], given_name: str | None = None) -> None:
        inputs = list(inputs)
        self._given_name = given_name
        self._stem_counts = Counter(_split_suffix(relative)[0].lower() for relative in inputs)
        [(name, count)] = Counter(str(relative).lower() for relative in inputs).most_common(1)
        if count > 1:
            raise InputError(f"Two inputs are named {name}, so their results would collide.")

    def name_alone(self, image: InputImage) -> BatchItem:
        """Return an image as an item whose result is a file of its own."""
        position = image.address.position
        label = "" if position is None else f"_{position.label}"
        return BatchItem(image, tuple(stem + label + suffix for stem, suffix in self._list_names(image)))

    def find_shared(self, image: InputImage) -> SharedResult | None:
        """Return the result that an image may share with the other positions of its file, if there can be one."""
        if image.address.position is None:
            return None
        for stem, suffix in self._list_names(image):
            if container := find_container(Path(stem + suffix), image.address.file):
                return SharedResult(stem + suffix, container)
        return None

    def _list_names(self, image: InputImage) -> list[tuple[str, str]]:
        """List the stem and suffix of each name for a file's result: the given one, or the input's and then TIFF's."""
        if self._given_name is not None:
            return [_split_suffix(PurePosixPath(self._given_name))]
        stem, suffix = _split_suffix(image.relative)
        names = [(stem, suffix)]
        if self._stem_counts[stem.lower()] > 1:  # a.czi and a.nd2 cannot both become a.ome.tif
            stem += suffix
        if not registry.find_writer(Path(image.relative)):  # a format that is only read, such as a microscope maker's
            names.append((stem, ".ome.tif"))
        return [*names, (stem, ".tif")]


def _split_suffix(path: PurePosixPath) -> tuple[str, str]:
    """Split a path before its suffix, which may be a double one such as .ome.tif."""
    suffix = path.name.removeprefix(registry.strip_suffix(Path(path)))
    return str(path).removesuffix(suffix), suffix
