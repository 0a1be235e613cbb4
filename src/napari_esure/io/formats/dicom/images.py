"""Which DICOM frames belong to one image."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from napari_esure.io.formats.dicom.acquisition import COMPONENTS
from napari_esure.io.formats.dicom.frames import Frame

# Headers hold rounded decimals, so values within these tolerances are the same.
COSINE_TOLERANCE = 1e-3
SPACING_TOLERANCE = 1e-3  # relative
POSITION_DECIMALS = 1  # of a millimetre, when looking for echoes of one slice


def group_into_images(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group frames into images. The largest is first, since a study begins with its localizers."""
    by_kind: dict[object, list[list[Frame]]] = defaultdict(list)
    for frame in frames:
        stands_alone = not frame.position and frame.file.options["number_of_frames"] > 1
        geometry = frame.shape, len(frame.position), len(frame.orientation), len(frame.spacing)
        candidates = by_kind[frame.kind, geometry, frame.file if stands_alone else None]
        for image in candidates:
            if _have_same_grid(frame, image[0]):
                image.append(frame)
                break
        else:
            candidates.append([frame])
    images = [echo for alike in by_kind.values() for image in alike for echo in _split_by_echo_time(image)]
    series = list(dict.fromkeys(image[0].file.series for image in images))

    def rank(image: list[Frame]) -> tuple[object, ...]:
        acquisition = image[0].acquisition
        component = COMPONENTS.index(acquisition.component or "magnitude")
        echo = acquisition.echo_number, acquisition.echo_time
        return -len(image), series.index(image[0].file.series), component, echo, acquisition.stack

    return sorted(images, key=rank)


def tell_apart(image: list[Frame], images: Sequence[list[Frame]]) -> str:
    """Say how an image differs from the others of its series, as in "phase, echo 2"."""
    siblings = [_describe(other[0]) for other in images if other[0].file.series == image[0].file.series]
    return ", ".join(
        text
        for place, text in enumerate(_describe(image[0]))
        if text and any(sibling[place] != text for sibling in siblings)
    )


def _describe(frame: Frame) -> tuple[str, ...]:
    acquisition = frame.acquisition
    return (
        acquisition.component,
        f"echo {acquisition.echo_number:g}" if acquisition.echo_number else "",
        f"TE {acquisition.echo_time:g} ms" if acquisition.echo_time else "",
        f"stack {acquisition.stack}" if acquisition.stack else "",
    )


def _have_same_grid(one: Frame, other: Frame) -> bool:
    cosines = zip(one.orientation, other.orientation, strict=True)
    spacings = zip(one.spacing, other.spacing, strict=True)
    is_parallel = all(abs(a - b) <= COSINE_TOLERANCE for a, b in cosines)
    return is_parallel and all(abs(a - b) <= SPACING_TOLERANCE * a for a, b in spacings)


def _split_by_echo_time(frames: list[Frame]) -> list[list[Frame]]:
    """Echoes need not be numbered. But an echo time that only varies from slice to slice makes no new image."""
    by_echo_time = defaultdict(list)
    echo_times_at = defaultdict(set)
    for frame in frames:
        place = tuple(round(coordinate, POSITION_DECIMALS) for coordinate in frame.position)
        echo_times_at[place].add(frame.acquisition.echo_time)
        by_echo_time[frame.acquisition.echo_time].append(frame)
    has_echoes = any(len(echo_times) > 1 for echo_times in echo_times_at.values())
    return list(by_echo_time.values()) if has_echoes else [frames]
