"""Gathering the results of a file's positions into one file, in the formats that hold several images.

Each position is first written as a file of its own, called a part. So positions can be made in any order and on any
machine, and one that fails or is interrupted costs no other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_esure.events import Progress, Task
from napari_esure.io import registry
from napari_esure.io.common import Part
from napari_esure.io.guard import Output
from napari_esure.io.positions import Position


@dataclass(frozen=True)
class Container:
    """A kind of file that holds several images.

    Attributes
    ----------
    module : str
        The module in `formats/` whose ``gather(path, parts, source)`` writes it, and yields each part as it is copied.
    part_suffix : str
        The suffix of the parts, which names their format.
    is_numbered : bool
        Whether an image in it is found by its position's number, and not by its name.
    """

    module: str
    part_suffix: str
    is_numbered: bool = False

    def find_address(self, position: Position) -> str:
        """Return the value of --image that finds a position in such a file."""
        return str(position.number) if self.is_numbered else position.name

    def gather(self, output: Output, parts: Sequence[Part], source: Path) -> Task[None]:
        """Write the parts into one file. They are the results of positions of the file `source`."""
        with output.write_atomically() as temporary:
            copied = registry.import_format(self.module).gather(temporary, parts, source)
            for count, _ in enumerate(copied, start=1):
                yield Progress("Writing", count / len(parts))


OME_TIFF = Container("tiff.gathering", ".ome.tif")
PLATE = Container("ome_zarr", ".ome.zarr")  # a field's name is its path, such as "A/1/0"
ZARR_COLLECTION = Container("ome_zarr", ".ome.zarr", is_numbered=True)


def find_container(path: Path, source: Path) -> Container | None:
    """Return how a file of this name holds the positions of the input `source`, or None if it holds one image."""
    writer = registry.find_writer(path)
    if writer is registry.import_format("ome_zarr"):
        return PLATE if is_plate(source) else ZARR_COLLECTION
    return OME_TIFF if writer in (registry.import_format("tiff"), registry.import_format("tiff.ome")) else None


def is_plate(path: Path) -> bool:
    """Tell whether an input is an OME-Zarr plate."""
    return registry.is_zarr(path) and bool(registry.import_format("ome_zarr").is_plate(path))
