"""Arranging the frames (planes) of one DICOM image along its axes, as volumes of slices.

Frames are grouped into slices by their position along the normal of the plane. The frames of each slice are sorted by
when they were acquired, and the n-th frame of every slice makes the n-th volume. The volumes run in time (T), unless
they differ in weighting, that is in a setting such as the diffusion gradient; their axis is then Q, a stack's letter
for an axis of any other kind. An image with missing or doubled frames is refused, and the argument `path` serves only
to name it in the error message. PS3.3 is a part of the DICOM standard.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.io.formats.dicom.frames import Frame

POSITION_TOLERANCE = 0.01  # pixels; frames this close along the normal are one slice, as headers hold rounded decimals
# Slices count as evenly spaced if each is within this fraction of a step of where even spacing from the first to the
# last would put it. One missing slice gives a quarter of a step or more. The least is for slices at 0, 1, 3 and 4,
# whose step seems to be 4/3, so that the second is 1/3 from its place.
STEP_TOLERANCE = 0.1
# Two numbers of a diffusion weighting are the same if they differ by at most this much, plus this fraction of their
# size. For b-values, which are large, that is about 5%, and those that a scanner is set to usually differ by more. For
# the components of unit gradients it is from 0.05 to 0.1.
DIFFUSION_TOLERANCE = 0.05
SECONDS_PER_DAY = 24 * 3600


@dataclass(frozen=True)
class Layout:
    """The frames of an image, as volumes of slices.

    Attributes
    ----------
    volumes : sequence of sequence of Frame
        The frames, indexed by volume and then by slice.
    volume_axis : str
        The letter of the axis along which the volumes lie: T for time, and Q for anything else.
    is_guess : bool
        Whether the headers leave the meaning of the axes open.
    step : array of shape (3,) or None
        The vector from one slice to the next in millimetres, if that is known and even. For a single slice it is the
        normal times the stated spacing, or times 1 mm if none is stated.
    """

    volumes: Sequence[Sequence[Frame]]
    volume_axis: str
    is_guess: bool
    step: Array | None = None

    @property
    def is_diffusion_series(self) -> bool:
        """Whether the volumes differ in b-value or gradient, or their image type says so."""
        acquisitions = [volume[0].acquisition for volume in self.volumes]
        weightings = {acquisition.weighting.diffusion for acquisition in acquisitions}
        return len(weightings) > 1 or acquisitions[0].is_diffusion


def lay_out(path: Path, frames: list[Frame]) -> Layout:
    """Arrange the frames of one image, or refuse them if some are missing or doubled."""
    first = frames[0]
    identities = {(frame.file.uid, frame.index, frame.acquisition, frame.position) for frame in frames}
    if len(identities) < len(frames):
        raise InputError(f"{path} holds a file of {first.file.series} twice. Remove the copy.")
    if not first.position:
        return _lay_out_without_positions(path, frames)

    slices = [_sort_by_acquisition(path, repeats) for repeats in _group_into_slices(path, frames)]
    step = _measure_step(path, slices)
    if any(map(_differ_in_weighting, slices)):
        return Layout(_match_weightings(path, slices), "Q", is_guess=False, step=step)
    volumes = list(zip(*slices, strict=True))
    if first.acquisition.is_diffusion:  # an anonymiser has removed the weightings
        return Layout(volumes, "Q", is_guess=False, step=step)
    is_guess = len(volumes) > 1 and not _are_timed(slices[0])
    return Layout(volumes, "T", is_guess, step)


def _lay_out_without_positions(path: Path, frames: list[Frame]) -> Layout:
    """Arrange frames whose headers give no position.

    If they differ in weighting or are a movie, each frame is a volume of one slice. Otherwise they are guessed to be
    the slices of one volume.
    """
    frames = _sort_by_acquisition(path, frames)
    _refuse_gap_in_numbers(path, frames)
    planes = [[frame] for frame in frames]
    if _differ_in_weighting(frames):
        return Layout(planes, "Q", is_guess=False)
    if frames[0].file.frame_time is not None:
        return Layout(planes, "T", is_guess=False)
    return Layout([frames], "T", is_guess=len(frames) > 1)


def _group_into_slices(path: Path, frames: list[Frame]) -> list[list[Frame]]:
    """Return the frames at each position along the normal, from the lowest to the highest."""
    first = frames[0]
    series = first.file.series
    # In millimetres. The pixel size only scales the tolerances here, so 1 mm will do if it is not stated.
    pixel_size = min(first.spacing, default=1)
    heights = np.array([frame.position for frame in frames]) @ first.normal
    order = np.argsort(heights)
    starts = np.flatnonzero(np.diff(heights[order]) > POSITION_TOLERANCE * pixel_size) + 1
    slices = [[frames[number] for number in numbers] for numbers in np.split(order, starts)]
    counts = [len(repeats) for repeats in slices]
    if min(counts) < max(counts):
        raise InputError(f"{path} is incomplete: a slice of {series} has {min(counts)} of its {max(counts)} frames.")
    for repeats in slices:
        if any(math.dist(frame.position, repeats[0].position) > pixel_size for frame in repeats):
            raise InputError(f"{path} has tiles of {series} side by side. Put each stack in a folder of its own.")
    return slices


def _sort_by_acquisition(path: Path, frames: list[Frame]) -> list[Frame]:
    """Sort by the dimension indices (PS3.3 C.7.6.17), and then by what else says when a frame was acquired.

    Instance numbers come late, since they need not be unique and some scanners shuffle them. But frames without a
    position may be slices, which are not acquired in their order, so for such frames the instance numbers come before
    the times.
    """
    times = [frame.acquisition.time_of_day for frame in frames]
    dates = {frame.acquisition.date for frame in frames}
    half_day = SECONDS_PER_DAY / 2
    # Times that are over half a day apart, with no change of date, are taken to be on either side of midnight.
    passes_midnight = max(times) - min(times) > half_day and len(dates) == 1

    def rank(frame: Frame) -> tuple[Any, ...]:
        acquisition = frame.acquisition
        time = acquisition.time_of_day
        if passes_midnight and time < half_day:
            time += SECONDS_PER_DAY
        by_time = (acquisition.number, acquisition.date, time, acquisition.phase)
        by_number = (acquisition.instance_number, frame.index)
        order = (by_time, by_number) if frame.position else (by_number, by_time)
        return acquisition.dimension_indices, acquisition.temporal_position, order, acquisition.weighting.sort_key

    if len(set(map(rank, frames))) < len(frames):
        raise InputError(f"Neither positions nor numbers give the order of {frames[0].file.series} in {path}.")
    return sorted(frames, key=rank)


def _differ_in_weighting(frames: Iterable[Frame]) -> bool:
    return len({frame.acquisition.weighting for frame in frames}) > 1


def _are_timed(frames: Sequence[Frame]) -> bool:
    """Tell whether the headers say that the frames of a slice run in time. Being repeated does not show that."""
    moments = {(frame.acquisition.temporal_position, frame.acquisition.phase) for frame in frames}
    return len(moments) > 1 or frames[0].file.frame_time is not None


def _match_weightings(path: Path, slices: list[list[Frame]]) -> list[Sequence[Frame]]:
    """Make volumes of one weighting each, in the order in which the first slice was acquired.

    The frames of each slice are sorted by weighting, and matched by their place in that order. Equality would not do,
    since some settings, such as inversion times, differ a little between slices.
    """
    ranked = [sorted(frames, key=lambda frame: frame.acquisition.weighting.sort_key) for frames in slices]
    volume_by_first_frame = {volume[0]: volume for volume in zip(*ranked, strict=True)}
    for first, volume in volume_by_first_frame.items():
        if not all(_have_same_diffusion(first, frame) for frame in volume):
            series = first.file.series
            raise InputError(f"{path} is incomplete: the slices of {series} have different diffusion weightings.")
    return [volume_by_first_frame[frame] for frame in slices[0]]


def _have_same_diffusion(one: Frame, other: Frame) -> bool:
    for ours, theirs in zip(one.acquisition.weighting.diffusion, other.acquisition.weighting.diffusion, strict=True):
        if ours == theirs:
            continue
        if len(ours) != len(theirs):
            return False
        if not np.allclose(ours, theirs, rtol=DIFFUSION_TOLERANCE, atol=DIFFUSION_TOLERANCE):
            return False
    return True


def _measure_step(path: Path, slices: list[list[Frame]]) -> Array | None:
    """Return the step between slices, or None if it varies. Under a tilted gantry it is not along the normal."""
    first = slices[0][0]
    if len(slices) == 1:
        # A NIfTI result needs a third direction for its place in space, so 1 mm stands in for a spacing that is not
        # stated. It does not become the stack's Z step, since a single slice has no axis Z.
        return first.normal * (first.slice_spacing or 1)
    positions = np.array([frames[0].position for frames in slices])
    even_positions, step = np.linspace(positions[0], positions[-1], len(positions), retstep=True)
    if np.linalg.norm(positions - even_positions, axis=1).max() <= STEP_TOLERANCE * np.linalg.norm(step):
        return np.asarray(step)
    # Uneven spacing may be intended. It is refused only if the instance numbers also show that a slice is missing.
    _refuse_gap_in_numbers(path, [frame for frames in slices for frame in frames])
    return None


def _refuse_gap_in_numbers(path: Path, frames: list[Frame]) -> None:
    """Refuse a gap in the instance numbers, which the scanner gives to its files, since a file is then missing.

    The numbers need only rise evenly, and not by 1, since the files of several echoes may be numbered in turn. The
    message names the first number that is missing from the widest gap.
    """
    numbers = sorted({frame.file.number for frame in frames if frame.file.number is not None})
    increments = np.diff(numbers)
    if len(set(increments)) > 1:
        missing = numbers[np.argmax(increments)] + increments.min()
        raise InputError(f"{path} is incomplete: {frames[0].file.series} has a gap, and no image {missing}.")
