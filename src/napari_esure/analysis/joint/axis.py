"""Find the axis of a stack along which planes may be denoised together."""

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.settings import MIN_JOINED_CHANNELS


def find_joint_axis(stack: Stack, setting: str) -> int | None:
    """Return the position among the stack's axes of the one that the setting `joint` means, or None.

    For "auto", it is a long axis that the file names as a spectrum or the like, or else a long C axis. An unnamed Q
    axis may hold stage positions, which have nothing in common.
    """
    if setting == "none":
        return None
    named = [] if stack.spectral_axis is None else [stack.spectral_axis.position]
    if setting == "auto":
        candidates = named + _list_positions(stack, "C")
        return next((position for position in candidates if stack.shape[position] >= MIN_JOINED_CHANNELS), None)

    positions = [position for position in _list_positions(stack, setting) if stack.shape[position] > 1]
    if not positions:
        raise InputError(f"{stack.name} has the axes {stack.axes}, with no planes along {setting} to join (--joint).")
    if len(positions) == 1:
        return positions[0]
    if named and named[0] in positions:
        return named[0]
    raise InputError(f"{stack.name} has several Q axes. Name the one to join C, with --axes.")


def _list_positions(stack: Stack, letter: str) -> list[int]:
    return [position for position, axis in enumerate(stack.axes) if axis == letter]
