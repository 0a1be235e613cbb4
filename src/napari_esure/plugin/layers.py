"""Turning a stack into napari layers, and what such a layer remembers of its stack.

A stack is the package's image type: pixels, which may be read lazily, with named axes and a calibration. A layer cannot
hold all of that, nor complex values, so each layer that the plugin makes keeps its stack in its metadata, as a
`Backing`. The way back, from a layer to a stack, is in `snapshot.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import dask.array
import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.lazy import move_plane_last
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack

# napari's description of a layer: its data, the keyword arguments of `add_image`, and the type of layer.
LayerData: TypeAlias = tuple[Any, dict[str, Any], str]

# The plugin's keys in a layer's metadata.
BACKING_KEY = "napari_esure"  # a `Backing`
NOISE_EDITS_KEY = "napari_esure_noise"  # what the user typed in the Noise widget, for `NoiseSettings.by_channel`
PREVIEW_KEY = "napari_esure_preview"  # only a preview's layer has it; true while its work is still running

# A lazy stack up to these sizes is read whole. A larger one is read a plane at a time, as the user looks at it.
MAX_LOADED_VALUES = 2**24  # 64 MiB of float32
MAX_INTERACTIVE_VALUES = 2**20  # while the user drags a slider; computing them takes some tens of milliseconds
MAX_CHUNK_SIDE = 4096  # pixels; bounds what is read at once of a very large plane

# The initial contrast limits of a layer.
CONTRAST_HALF_SIDE = 256  # pixels; they are measured only this far from the centre, so that little is read
CONTRAST_QUANTILES = (0.002, 0.998)  # of the values; not the extremes, which may be hot or dead pixels

DECIBEL_EPSILON = 1e-20  # is added to a magnitude, so that zero has a logarithm
NAPARI_UNITS = {"s": "second", "um": "micrometer"}  # napari's names for the units of a stack's calibration


class Membership(NamedTuple):
    """Which channel of which stack a layer shows, if each of the stack's channels has a layer of its own."""

    whole: Stack
    channel: int


@dataclass(frozen=True, repr=False)
class Backing:
    """What a layer that the plugin has made remembers of its stack.

    Attributes
    ----------
    stack : Stack
        The stack that the layer shows, with its complex values if it has any.
    shown : array
        The array that the layer was given. If the layer's data are later replaced, `stack` is out of date.
    decibels : bool
        Whether the magnitude of complex values is shown in decibels.
    is_phase : bool
        Whether the layer shows the phase of complex values.
    membership : Membership or None
        The stack with several channels that `stack` was split from, if any, and which channel it is.
    dask_name : str or None
        The name that `shown` had at first, if it is a dask array. Assigning to its pixels gives it another.
    """

    stack: Stack
    shown: Any
    decibels: bool = False
    is_phase: bool = False
    membership: Membership | None = None
    dask_name: str | None = None

    def describes(self, data: Any) -> bool:
        """Return whether a layer with these data still shows the stack."""
        return data is self.shown and _get_dask_name(data) == self.dask_name

    def __deepcopy__(self, memo: Any) -> Backing:
        # napari copies the metadata deeply when it duplicates a layer, but a stack may be huge or hold an open file.
        return self


def find_membership(metadata: dict[str, Any], shape: Sequence[int]) -> Membership | None:
    """Return which channel of which stack a layer with this metadata and shape shows, if any.

    napari copies the metadata to projections and the like, which are no longer channels of that stack. Their shape
    tells them apart.
    """
    membership = getattr(metadata.get(BACKING_KEY), "membership", None)
    if membership is not None and tuple(shape) == metadata[BACKING_KEY].shown.shape:
        return membership
    return None


def get_full_resolution(data: Any, multiscale: bool) -> Any:
    """Return a layer's data, or their finest level if the layer is multiscale."""
    return data[0] if multiscale else data


def magnitude(values: Array, decibels: bool) -> Array:
    """Return |values| as float32, or 20 log10 |values| if `decibels` is true."""
    magnitudes = np.abs(values)
    if decibels:
        magnitudes = 20 * np.log10(magnitudes + DECIBEL_EPSILON)
    return np.asarray(magnitudes, np.float32)


def estimate_contrast_limits(data: Any) -> tuple[float, float]:
    """Return contrast limits that suit the centre of the middle plane. The plane is the last two axes."""
    middle_plane = [size // 2 for size in data.shape[:-2]]
    centre = [slice(max(size // 2 - CONTRAST_HALF_SIDE, 0), size // 2 + CONTRAST_HALF_SIDE) for size in data.shape[-2:]]
    values = np.asarray(data[*middle_plane, *centre], float)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 1
    low, high = np.quantile(finite, CONTRAST_QUANTILES).tolist()
    return (low, high) if high > low else (low, low + 1)


def as_layers(
    stack: Stack,
    layer_kwargs: dict[str, Any] | None = None,
    *,
    decibels: bool = False,
    membership: Membership | None = None,
    is_interactive: bool = False,
) -> list[LayerData]:
    """Describe the layers that show a stack, without splitting its channels.

    Parameters
    ----------
    stack : Stack
        The image to show.
    layer_kwargs : dict, optional
        Keyword arguments for `add_image`. If they are given, the stack's axes keep their order. By default Y and X
        are moved last, and the axis labels, scale and units are those of the stack.
    decibels : bool
        Whether the magnitude of complex values is shown in decibels.
    membership : Membership, optional
        The stack that this one is a channel of.
    is_interactive : bool
        Whether the window waits for this call. Then only a very small stack is read whole, and any other stays lazy.

    Returns
    -------
    list of LayerData
        One layer for real values. For complex values, a hidden layer of the phase and then one of the magnitude.
    """
    if layer_kwargs is None:
        stack = move_plane_last(stack)  # napari shows the last two axes
        layer_kwargs = _describe_axes(stack)

    def describe_layer(shown: Any, name: str, *, is_phase: bool = False, **more_kwargs: Any) -> LayerData:
        backing = Backing(stack, shown, decibels, is_phase, membership, _get_dask_name(shown))
        return shown, {**layer_kwargs, "name": name, "metadata": {BACKING_KEY: backing}, **more_kwargs}, "image"

    if stack.dtype.kind != "c":
        shown = _as_viewable(stack, is_interactive)
        # Pixels in memory are shared with the layer, so that edits to it count. A lazy stack keeps its own reader:
        # dask would ask it for one plane at a time, and a file that is stored by spectra is read again for each.
        if isinstance(shown, np.ndarray):
            stack = replace(stack, data=shown)
        return [describe_layer(shown, stack.name)]
    phases = _as_viewable(stack, is_interactive, np.angle)
    magnitudes = _as_viewable(stack, is_interactive, lambda values: magnitude(values, decibels))
    phase_kwargs: dict[str, Any] = {"colormap": "twilight", "contrast_limits": (-np.pi, np.pi), "visible": False}
    return [
        describe_layer(phases, f"{stack.name} phase", is_phase=True, **phase_kwargs),
        describe_layer(magnitudes, stack.name),
    ]


def _get_dask_name(data: Any) -> str | None:
    return str(data.name) if isinstance(data, dask.array.Array) else None


def _describe_axes(stack: Stack) -> dict[str, Any]:
    """Return the keyword arguments that give a layer the axes and the calibration of a stack."""
    is_rgb = stack.size("S") > 2  # S is the axis of RGB(A) samples, which napari does not count as an axis
    axes = stack.axes[:-1] if is_rgb else stack.axes
    return {
        "rgb": is_rgb,
        "axis_labels": list(axes),
        "scale": [stack.scale.get(axis, 1) for axis in axes],
        "units": [NAPARI_UNITS.get(stack.units.get(axis, ""), "pixel") for axis in axes],
    }


def _as_viewable(stack: Stack, is_interactive: bool, convert: Any = None) -> Any:
    """Return a stack's pixels, passed through `convert` if it is given, as an array that napari can show.

    That is a NumPy array if the stack is small or is one already, and else a dask array that reads plane by plane.
    """
    if convert is None and isinstance(stack.data, np.ndarray):
        return stack.data
    convert = convert or np.asarray
    dtype = convert(np.ones(1, stack.dtype)).dtype
    lazy = LazyArray(stack.shape, dtype, lambda key: convert(stack.read(key)))
    max_values = MAX_INTERACTIVE_VALUES if is_interactive else MAX_LOADED_VALUES
    if math.prod(stack.shape) <= max_values:
        return lazy[:]
    chunks = tuple(
        min(size, MAX_CHUNK_SIDE) if axis in "YXS" else 1 for axis, size in zip(stack.axes, stack.shape, strict=True)
    )
    empty_example = np.empty((0,) * len(chunks), dtype)  # tells dask the type, so that it reads nothing to find it
    return dask.array.from_array(lazy, chunks, name=False, fancy=False, meta=empty_example)
