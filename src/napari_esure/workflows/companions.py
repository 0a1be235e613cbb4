"""Match each input with its companion, which is a second exposure or a clean reference of the same scene.

Files are matched by name, or by order if no name is shared. The positions in two files are matched in the same way.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

from napari_esure.errors import InputError
from napari_esure.io.positions import Position
from napari_esure.workflows.sources import Address, ReadOptions


class Companions:
    """The companions that one option gives.

    Parameters
    ----------
    given : Path or None
        The option's file or folder.
    option : str
        Its name, such as "--pair", for error messages.
    inputs : mapping
        The input files, with their paths relative to the root of the batch.
    read_options : ReadOptions
        How the files are found and read.
    ignored : collection of Path
        Subfolders that are not searched.

    Attributes
    ----------
    files : dict
        The companion's file for each input file.
    """

    def __init__(
        self,
        given: Path | None,
        option: str,
        inputs: Mapping[Path, PurePosixPath],
        read_options: ReadOptions,
        ignored: Collection[Path] = (),
    ) -> None:
        self._option = option
        self._read_options = read_options
        self._positions: dict[Path, dict[Position, Position]] = {}  # the matches within each input file
        self.files = {} if given is None else self._match_files(given.absolute(), inputs, ignored)

    def find(self, image: Address, positions: Sequence[Position]) -> Address | None:
        """Return the companion of an image, or None if the option was not given. `positions` are all of its file."""
        file = self.files.get(image.file)
        if file is None:
            return None
        if image.position is None:
            return Address(file)
        if image.file not in self._positions:
            self._positions[image.file] = self._match_positions(file, positions)
        if image.position not in self._positions[image.file]:
            raise InputError(f"{file}, from {self._option}, has no image that matches {image.position.name}.")
        return Address(file, self._positions[image.file][image.position])

    def _match_files(
        self, given: Path, inputs: Mapping[Path, PurePosixPath], ignored: Collection[Path]
    ) -> dict[Path, Path]:
        companions = self._read_options.find_files([given], ignored)
        shares_names = not set(companions.values()).isdisjoint(inputs.values())
        if shares_names and given not in companions:
            return {file: given / relative for file, relative in inputs.items()}  # a missing one fails only its file
        if len(companions) != len(inputs):
            raise InputError(
                f"{self._option} gives {len(companions)} files for {len(inputs)} inputs, and their names differ."
            )
        if [each.parent for each in companions.values()] != [each.parent for each in inputs.values()]:
            raise InputError(f"The files from {self._option} do not lie in the same subfolders as the inputs.")
        return dict(zip(inputs, companions, strict=True))

    def _match_positions(self, file: Path, positions: Sequence[Position]) -> dict[Position, Position]:
        companions = self._read_options.list_positions(file, is_alone=len(self.files) == 1).positions
        by_name = {companion.name: companion for companion in companions}
        matches = {position: by_name[position.name] for position in positions if position.name in by_name}
        if not matches and len(companions) == len(positions):
            return dict(zip(positions, companions, strict=True))
        return matches
