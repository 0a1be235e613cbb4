"""Grouping DICOM frames (planes) into images, each of which can become one stack.

A folder may hold several series, and one series may hold several images: the echoes of an MRI sequence, its magnitude
and phase, or slices in different directions. Frames belong to one image if they are of the same kind
(`attributes.IMAGE_KIND`), have the same size, orientation and pixel spacing, and are not different echoes.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from napari_esure.io.formats.dicom.acquisition import COMPONENTS
from napari_esure.io.formats.dicom.frames import Frame

# Headers hold rounded decimals, so values within these tolerances are the same.
COSINE_TOLERANCE = 1e-3  # absolute, for the components of the directions of rows and columns
SPACING_TOLERANCE = 1e-3  # relative, for the pixel spacing
# Positions in millimetres are rounded to this many decimals, when looking for the echoes of one slice.
POSITION_DECIMALS = 1


def group_into_images(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group frames into images.

    The image with the most frames comes first, and so is opened by default. The order of the files would not do, since
    a study begins with small scout scans. Images of equal length are sorted by series, then with magnitude before
    phase, and then by echo.
    """
    images = []
    for alike in _group_by_kind_and_geometry(frames):
        images += _split_by_echo_time(alike)
    series_order = list(dict.fromkeys(image[0].file.series for image in images))

    def rank(image: list[Frame]) -> tuple[object, ...]:
        acquisition = image[0].acquisition
        return (
            -len(image),
            series_order.index(image[0].file.series),
            COMPONENTS.index(acquisition.component or "magnitude"),
            acquisition.echo_number,
            acquisition.echo_time,
            acquisition.stack,
        )

    return sorted(images, key=rank)


def _group_by_kind_and_geometry(frames: Iterable[Frame]) -> list[list[Frame]]:
    # Properties that must be exactly equal make up a dictionary's key. Orientation and spacing need only agree within a
    # tolerance, so they are compared with each group that has the same key.
    groups_by_key: dict[object, list[list[Frame]]] = defaultdict(list)
    for frame in frames:
        # A file of several frames without positions, such as a movie, is an image by itself.
        stands_alone = not frame.position and frame.file.options["number_of_frames"] > 1
        own_file = frame.file if stands_alone else None
        stated_geometry = (len(frame.position), len(frame.orientation), len(frame.spacing))
        groups = groups_by_key[frame.kind, frame.shape, stated_geometry, own_file]
        for group in groups:
            if _have_same_orientation_and_spacing(frame, group[0]):
                group.append(frame)
                break
        else:
            groups.append([frame])
    return [group for groups in groups_by_key.values() for group in groups]


def tell_apart(image: list[Frame], images: Sequence[list[Frame]]) -> str:
    """Say how an image differs from the others of its series, as in "phase, echo 2"."""
    siblings = [_describe(other[0]) for other in images if other[0].file.series == image[0].file.series]
    return ", ".join(
        text
        for index, text in enumerate(_describe(image[0]))
        if text and any(sibling[index] != text for sibling in siblings)
    )


def _describe(frame: Frame) -> tuple[str, ...]:
    acquisition = frame.acquisition
    return (
        acquisition.component,
        f"echo {acquisition.echo_number:g}" if acquisition.echo_number else "",
        f"TE {acquisition.echo_time:g} ms" if acquisition.echo_time else "",
        f"stack {acquisition.stack}" if acquisition.stack else "",
    )


def _have_same_orientation_and_spacing(one: Frame, other: Frame) -> bool:
    cosines = zip(one.orientation, other.orientation, strict=True)
    spacings = zip(one.spacing, other.spacing, strict=True)
    is_parallel = all(abs(a - b) <= COSINE_TOLERANCE for a, b in cosines)
    return is_parallel and all(abs(a - b) <= SPACING_TOLERANCE * a for a, b in spacings)


def _split_by_echo_time(frames: list[Frame]) -> list[list[Frame]]:
    """Split frames into an image for each echo time, if some slice was recorded at several.

    This finds echoes that are not numbered. An echo time that only varies from slice to slice makes no new image.
    """
    by_echo_time = defaultdict(list)
    echo_times_at = defaultdict(set)
    for frame in frames:
        position = tuple(round(coordinate, POSITION_DECIMALS) for coordinate in frame.position)
        echo_times_at[position].add(frame.acquisition.echo_time)
        by_echo_time[frame.acquisition.echo_time].append(frame)
    has_echoes = any(len(echo_times) > 1 for echo_times in echo_times_at.values())
    return list(by_echo_time.values()) if has_echoes else [frames]
