"""Moving the regions with the specimen, in a movie that has rigid motion.

The regions move by whole pixels, and the raw pixels are never interpolated, since that would change their noise.

Whether a result is registered is read from its pixels. An array, and most files, keep no record of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.channel import Channel, Index
from napari_esure.data.motion import Motion, read_shifted
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Notice, Task
from napari_esure.measurement.pairing import view_result
from napari_esure.motion.tracking import choose_motion_axis, find_motion
from napari_esure.settings import NoiseSettings

COMPARED_PLANES = 8  # of those that moved farthest, in which a registered result differs most from one that is not
COMPARED_SIDE = 1024  # pixels; of a larger plane, only a box at the centre is compared


@dataclass(frozen=True)
class Following:
    """How the regions move.

    Attributes
    ----------
    motion : Motion or None
        The motion that they follow in the raw image, or None if they stay in place.
    is_result_registered : bool
        Whether the motion was removed from the result, so that they stay in place there.
    """

    motion: Motion | None = None
    is_result_registered: bool = False

    def get_shift(self, channel: Channel, index: Index) -> Array:
        """Return how far the regions lie from where they were given, in one raw plane, in pixels along Y and X."""
        return np.zeros(2) if self.motion is None else self.motion.get_shift(channel, index)


def choose_following(
    analyses: Sequence[ChannelAnalysis], result: Stack, varying_axes: Sequence[int], settings: NoiseSettings
) -> Task[Following]:
    """Decide whether the regions follow the motion, and tell the user.

    They do if the result is registered, or if the settings ask for it. But regions that change from frame to frame,
    along one of the stack's `varying_axes`, were found on the result, and move with an unregistered one already.
    """
    raw = analyses[0].channel.stack
    motion = analyses[0].motion or (yield from _find_any_motion(analyses, settings))
    if motion is None:
        return Following()
    if _is_registered(analyses, result, motion):
        yield Notice(f"{result.name} is registered, so the regions follow the motion in {raw.name}.")
        return Following(motion, is_result_registered=True)
    frame_axis = analyses[0].channel.grid_axes[motion.axis]
    if raw.axes.index(frame_axis) in varying_axes:
        return Following()
    if settings.register:
        yield Notice("The regions follow the motion, from the scene's median place.")
        return Following(motion)
    if raw.may_be_time(frame_axis):
        text = f"{raw.name} has {motion}, but the regions stay in place. With --register they follow it."
        yield Notice(text, warning=True)
    return Following()


def _find_any_motion(analyses: Sequence[ChannelAnalysis], settings: NoiseSettings) -> Task[Motion | None]:
    """Look for motion as a registration would have: in every frame, and along Z too. The analysis looks at a sample."""
    # A channel whose noise changes between planes has several analyses, and counts once.
    channels = list({each.channel.position: each.channel for each in analyses if each.is_noisy}.values())
    axis = choose_motion_axis(analyses[0].channel.stack, None, is_asked=True)
    if settings.register or not settings.seeks("motion") or not channels or axis is None:
        return None
    return (yield from find_motion(channels, axis, thoroughly=True))


def _is_registered(analyses: Sequence[ChannelAnalysis], result: Stack, motion: Motion) -> bool:
    """Return whether the result is closer to the raw planes when the motion is put back into it."""
    channel = next(each.channel for each in analyses if each.is_noisy)
    raw = Channel(channel.stack, channel.number, channel.samples, channel.encoding)
    restored = view_result(raw, result)
    boxes = cut_boxes(raw.plane_shape, COMPARED_SIDE)
    box: Box = boxes[len(boxes) // 2]
    distances = np.linalg.norm(motion.shifts, axis=-1)
    gain = 0.0
    for flat_index in np.argsort(distances, axis=None)[-COMPARED_PLANES:]:
        index = tuple(map(int, np.unravel_index(flat_index, distances.shape)))
        recorded = raw.read(index, box)
        moved = read_moved(restored, index, box, motion.shifts[index])
        gain += np.nansum((recorded - restored.read(index, box)) ** 2 - (recorded - moved) ** 2)
    return gain > 0


def read_moved(channel: Channel, index: Index, box: Box, shift: Array) -> Array:
    """Read a box of a plane whose scene is moved by `shift`, as (component, y, x), with NaN where none comes to lie."""
    return read_shifted(lambda source: channel.read(index, source), box, -shift, channel.plane_shape)
