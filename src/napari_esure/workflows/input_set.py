"""The images that a command works on: each position of each file, with its second exposure and its reference."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from napari_esure.data.stack import Stack
from napari_esure.events import Notice, Task
from napari_esure.io.gathering import is_plate
from napari_esure.io.inputs import MAX_LISTED_IMAGES
from napari_esure.io.positions import Position
from napari_esure.workflows.companions import Companions
from napari_esure.workflows.journal import hash_inputs, read_stamp
from napari_esure.workflows.sources import Address, ReadOptions


@dataclass(frozen=True)
class InputImage:
    """One image among the inputs. It holds no pixels, so it can be kept for thousands, and be sent to a worker.

    Attributes
    ----------
    address : Address
        The file that opens it, and its position there if the file has several.
    relative : PurePosixPath
        That file's path from the root of the batch.
    pair : Address or None
        Its second exposure.
    inputs : tuple of Path
        All files of the image and of its second exposure.
    contents : tuple of Path
        The same, but of a Zarr folder with several images only the part that is this image's.
    pixels : int
        The number of its pixels.
    """

    address: Address
    relative: PurePosixPath
    pair: Address | None
    inputs: tuple[Path, ...]
    contents: tuple[Path, ...]
    pixels: int

    @property
    def name(self) -> str:
        """What messages call it, such as "day1/cells.lif [Series002]". No other image of the batch has this name."""
        return _name_image(self.relative, self.address.position)

    def hash_contents(self) -> str:
        """Return a checksum of its files. A file is read only once for all its positions."""
        if self.address.position is None:
            return hash_inputs(self.contents)
        return _hash_once(self.contents, read_stamp(self.contents))


class OpenedInput(NamedTuple):
    """An image that is open, with any second exposure."""

    image: InputImage
    stack: Stack
    pair: Stack | None


class FailedInput(NamedTuple):
    """A file, or a position in it, that could not be opened."""

    name: str
    address: Address
    error: Exception


class InputSet:
    """The inputs of one command.

    Parameters
    ----------
    paths : sequence of Path
        Files, or folders of them.
    read_options : ReadOptions
        How they are found and read.
    pair, reference : Path, optional
        A second exposure or a clean image of the input, or a folder with one for each.
    ignored : collection of Path
        Further subfolders that hold no inputs, such as that of the results.

    Attributes
    ----------
    files : dict
        The image files, each with its path from the root of the batch.
    has_many_files : bool
        Whether the inputs are several paths, or a folder of separate images.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        read_options: ReadOptions,
        pair: Path | None = None,
        reference: Path | None = None,
        ignored: Collection[Path] = (),
    ) -> None:
        self._paths = paths
        self._read_options = read_options
        self._ignored = [*ignored, *filter(None, (pair, reference))]
        found = read_options.find_files(paths, self._ignored)
        self.files = {file.absolute(): relative for file, relative in found.items()}
        self.has_many_files = read_options.has_many_files(paths)
        self._pairs = Companions(pair, "--pair", self.files, read_options, [*self._ignored, *paths])
        self._references = Companions(reference, "--reference", self.files, read_options, [*self._ignored, *paths])
        self._positions: dict[Path, list[Position]] = {}  # of each file that has been listed; empty if it is one image
        self._left_out: dict[Path, list[str]] = {}  # the names of those images in such a file that are no positions
        self._members: set[Path] = set()  # an image may be stored in several files, which are no inputs of their own

    @property
    def all_files(self) -> list[Path]:
        """The image files, and those of their second exposures and references."""
        return [*self.files, *self._pairs.files.values(), *self._references.files.values()]

    @property
    def is_one_image(self) -> bool:
        """Whether there is only a single image to work on."""
        return not self.has_many_files and not self._list_positions(next(iter(self.files)))

    def announce(self) -> Task[None]:
        """Yield what the user should know of the images that are not taken, in the files that have been listed."""
        for path in self._paths:
            if subfolder := self._read_options.find_unread_subfolder(path, self._ignored):
                yield Notice(f"Subfolders such as {subfolder} hold images too. --recursive takes them.", warning=True)
        for file, names in self._left_out.items():
            listed = "; ".join(names[:MAX_LISTED_IMAGES]) + ("; …" if len(names) > MAX_LISTED_IMAGES else "")
            text = f"Left out of {self.files[file]}, as they seem to be no positions: {listed}."
            yield Notice(f"{text} --image takes one by its name or number.", warning=True)

    def open_each(self, file: Path) -> Iterator[OpenedInput | FailedInput]:
        """Open the images of one of the `files`. It has none if it is a part of an image that was opened before."""
        try:
            if file.resolve() in self._members:
                return
            positions: Sequence[Position | None] = self._list_positions(file) or [None]
        except Exception as error:
            yield FailedInput(str(self.files[file]), Address(file), error)
            return
        for position in positions:
            try:
                yield self.open(Address(file, position))
            except Exception as error:
                yield FailedInput(_name_image(self.files[file], position), Address(file, position), error)

    def open_first(self) -> OpenedInput:
        """Open the one image of a run that has no more."""
        return self.open(Address(next(iter(self.files))))

    def open(self, address: Address) -> OpenedInput:
        """Open an image and its second exposure."""
        stack = self._read_options.open(address.file, position=address.position)
        if address.file in self._positions:  # `announce` names those of its other images that are not taken
            stack = replace(stack, images=())
        self._members |= {member.resolve() for member in stack.files[1:]}
        inputs = stack.files
        contents = _list_contents(stack, address)
        pair = None
        pair_address = self._pairs.find(address, self._positions.get(address.file, []))
        if pair_address is not None:
            pair = self._read_options.open_companion(pair_address.file, stack, position=pair_address.position)
            assert pair is not None
            inputs += pair.files
            contents += _list_contents(pair, pair_address)
        image = InputImage(address, self.files[address.file], pair_address, inputs, contents, stack.pixels)
        return OpenedInput(image, stack, pair)

    def open_reference(self, opened: OpenedInput) -> Stack | None:
        """Open the clean reference of an image, if references were given."""
        address = opened.image.address
        reference = self._references.find(address, self._positions.get(address.file, []))
        if reference is None:
            return None
        return self._read_options.open_companion(reference.file, opened.stack, "reference", reference.position)

    def _list_positions(self, file: Path) -> list[Position]:
        """List the positions to take from a file, or none if just the one image is taken that `ReadOptions` name."""
        options = self._read_options
        takes_all = options.asks_for_all or (self.has_many_files and options.image is None)
        if takes_all and file not in self._positions:
            positions, left_out = options.list_positions(file, is_alone=not self.has_many_files)
            has_several = len(positions) > 1 or is_plate(file)  # a plate stays one, even with a single field
            self._positions[file] = positions if has_several else []
            if left_out:
                self._left_out[file] = left_out
        return self._positions.get(file, [])


def _name_image(relative: PurePosixPath, position: Position | None) -> str:
    return str(relative) if position is None else f"{relative} [{position.name}]"


def _list_contents(stack: Stack, address: Address) -> tuple[Path, ...]:
    if address.position is not None and stack.files == (address.file,):
        return (address.file / address.position.subfolder,)
    return stack.files


@functools.lru_cache(maxsize=16)  # a batch works on only a few files at a time
def _hash_once(files: tuple[Path, ...], stamp: object) -> str:
    """Return a checksum of files. Their `stamp` is an argument only so that a changed file misses the cache."""
    return hash_inputs(files)
