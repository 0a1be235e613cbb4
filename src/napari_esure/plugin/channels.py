"""Splitting a stack into one napari layer for each channel, and joining such layers into one stack again.

napari shows an image with several channels as a composite: a layer for each channel, in its own colour, blended
additively. The rest of the package works on one stack with an axis C. `grouping.py` finds the layers that belong
together.

A snapshot is a layer as it was when work began. A layer's membership says which channel of which stack it shows, if the
plugin has split it from one. A key is a tuple of slices that selects part of an array.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.utils.colormaps import AVAILABLE_COLORMAPS, ensure_colormap

from napari_esure.data.acquisition import get_acquisition, with_acquisition, with_joined_acquisition
from napari_esure.data.array_types import Key
from napari_esure.data.display import choose_colours, is_composite
from napari_esure.data.lazy import keep_shared_spectral_axis, stack_lazily, transpose_lazily
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.spectral import SpectralAxis
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import from_bytes, get_colours, with_colours
from napari_esure.io.common import ANONYMOUS_NAME_KEY, with_anonymous_name
from napari_esure.plugin.layers import LayerData, Membership, as_layers, estimate_contrast_limits
from napari_esure.plugin.snapshot import Snapshot

# napari's colormaps that run from black to one colour. A channel that has one of these colours is given the colormap's
# name, and not a hex code.
NAMED_COLORMAPS = ("gray", "red", "green", "blue", "cyan", "magenta", "yellow")


@dataclass(frozen=True)
class Composite(Snapshot):
    """Several layers as they were when work began, taken as the channels of one image.

    Attributes
    ----------
    channels : tuple of Snapshot
        A snapshot of each layer. The inherited `data`, `state` and `path` are those of the first.
    """

    channels: tuple[Snapshot, ...] = ()

    @property
    def parts(self) -> tuple[Snapshot, ...]:
        """A snapshot of each layer."""
        return self.channels

    @property
    def name(self) -> str:
        """The name of the stack that the layers were split from, or else all of their names."""
        if self.membership:
            return self.membership.whole.name
        return " + ".join(part.name for part in self.parts)

    @property
    def noise_edits(self) -> str | None:
        """The values that the user gave in the Noise widget, as a JSON list with an entry for each layer."""
        edits = [json.loads(part.noise_edits or "[{}]")[0] for part in self.parts]
        return json.dumps(edits) if any(edits) else None

    @property
    def _channel_axis(self) -> int:
        """The index of the axis C in the joined stack. It is where it was before the split, or else first."""
        return self.membership.whole.axes.index("C") if self.membership else 0

    def to_stack(self, axes: str | None = None) -> Stack:
        """Return the layers as one lazy stack with an axis C. `axes`, if given, are those of a single layer."""
        stacks = [part.to_stack(axes) for part in self.parts]
        whole = self._join(stacks)
        if any(ANONYMOUS_NAME_KEY in stack.extras for stack in stacks):  # the layers' names may be a patient's
            distinct_names = dict.fromkeys(stack.name for stack in stacks)
            whole = with_anonymous_name(whole, " + ".join(distinct_names))
        whole = with_colours(whole, (to_hex_colour(part.state["colormap"]) for part in self.parts))

        axis_order = list(range(1, len(whole.shape)))
        axis_order.insert(self._channel_axis, 0)
        whole = transpose_lazily(whole, axis_order)
        if spectral_channels := self._find_spectral_channels():
            whole = whole.with_spectral_axis(spectral_channels)

        if not self.membership and len(stacks[0].extras.get("optics", ())) == len(stacks):
            # Another plugin's reader has split one file into these layers. The first layer's stack then describes the
            # acquisition of all channels, such as their optics, so there is nothing to join.
            return whole
        return with_joined_acquisition(whole, stacks, "C", [len(stacks)])

    def split(self, result: Stack) -> list[tuple[Stack, Membership | None]]:
        """Return for each layer its channel of a result, and which channel that is."""
        return _split_channels(result)

    def to_stack_key(self, key: Sequence[slice], layer_index: int = 0) -> tuple[slice, ...]:
        """Return the slices of the joined stack that hold what `key` selects in one of the layers."""
        axis = self._channel_axis
        return (*key[:axis], slice(layer_index, layer_index + 1), *key[axis:])

    def split_block(self, pixels: Any, origin: Sequence[int]) -> dict[int, tuple[Any, tuple[int, ...]]]:
        """Divide a block of the joined stack, whose first pixel has the index `origin`, among the layers.

        Return, by the index of each layer that it covers, that layer's pixels and their origin in the layer.
        """
        axis = self._channel_axis
        origin_in_layer = (*origin[:axis], *origin[axis + 1 :])
        channels = enumerate(np.moveaxis(pixels, axis, 0), start=origin[axis])
        return {index: (channel_pixels, origin_in_layer) for index, channel_pixels in channels}

    def _find_spectral_channels(self) -> SpectralAxis | None:
        """Return the axis C, if the layers were all split from one stack of which that was the spectral axis."""
        if self.membership is None:
            return None
        whole = self.membership.whole
        are_from_one_stack = all(part.membership and part.membership.whole is whole for part in self.parts)
        axis = whole.spectral_axis
        return axis if are_from_one_stack and axis and axis.position == self._channel_axis else None

    def _join(self, stacks: Sequence[Stack]) -> Stack:
        """Stack the layers' stacks lazily along a new first axis, C."""
        first = keep_shared_spectral_axis([_free_letter_c(stack) for stack in stacks])
        if first.guessed:
            # The axes were guessed from the shape, and a short one may have been taken for C. But the layers are the
            # channels, so that axis becomes Z or T, or else Q, which stands for unrelated images.
            unused = next((axis for axis in "ZT" if axis not in first.axes), "Q")
            first = replace(first, axes=first.axes.replace("C", unused))
        if "C" in first.axes or any(stack.shape != first.shape for stack in stacks):
            raise InputError(f"{self.name} are not the channels of one image: they must have one shape, without C.")
        dtype = np.result_type(*(stack.dtype for stack in stacks))
        data = stack_lazily((len(stacks),), first.shape, dtype, lambda channel, key: stacks[channel].read(key))
        names = [_name_channel(stack) for stack in stacks]
        if len(set(names)) < len(names):  # as when a result stands beside its original
            names = [stack.name for stack in stacks]
        inputs = tuple(path for stack in stacks for path in stack.inputs)
        whole = replace(first, data=data, axes=f"C{first.axes}", channels=tuple(names), derived_from=inputs)
        return replace(whole, name=self.name)


def join_snapshots(parts: Sequence[Snapshot]) -> Snapshot:
    """Return the snapshots of one or more layers as the snapshot of one image."""
    first = parts[0]
    if len(parts) == 1:
        return first
    return Composite(first.data, first.state, first.path, tuple(parts))


def to_hex_colour(colormap: Any) -> str:
    """Return the colour in which a colormap shows the highest values, as "#rrggbb"."""
    rgb = ensure_colormap(colormap).colors[-1, :3]
    return from_bytes(np.round(255 * rgb))


def as_channel_layers(stack: Stack) -> list[LayerData]:
    """Describe the layers for a newly opened stack. Each channel has its name, its colour and its own contrast."""
    colormap_names = {to_hex_colour(AVAILABLE_COLORMAPS[name]): name for name in NAMED_COLORMAPS}
    if not is_composite(stack):
        layers = as_layers(stack)
        # A single channel without RGB samples, the axis S, gets the colour that its file states.
        if stack.size("C") == stack.size("S") == 1 and (colour := get_colours(stack)[0]):
            _, layer_kwargs, _ = layers[-1]
            layer_kwargs["colormap"] = colormap_names.get(colour, colour)
        return layers

    layers = []
    for (channel, membership), colour in zip(_split_channels(stack), choose_colours(stack), strict=True):
        (layer,) = as_layers(channel, membership=membership)
        data, layer_kwargs, _ = layer
        layer_kwargs["colormap"] = colormap_names.get(colour, colour)
        layer_kwargs["blending"] = "additive"
        layer_kwargs["contrast_limits"] = estimate_contrast_limits(data)
        layers.append(layer)
    return layers


def _free_letter_c(stack: Stack) -> Stack:
    """Return a layer's stack with its spectral axis as Q if that was C, since the layers need that letter."""
    axis = stack.spectral_axis
    if axis is None or stack.axes[axis.position] != "C":
        return stack
    return replace(stack, axes=stack.axes.replace("C", "Q")).with_spectral_axis(axis)


def _name_channel(stack: Stack) -> str:
    """Return the name of the channel that a layer's stack shows.

    A layer called "GFP denoised" still shows the channel GFP. If the user has renamed the layer, its name is used,
    unless the stack is anonymised, since a layer's name may then be a patient's.
    """
    for name in stack.channels:
        if stack.name.startswith(name) or ANONYMOUS_NAME_KEY in stack.extras:
            return name
    return stack.name


def _split_channels(whole: Stack) -> list[tuple[Stack, Membership | None]]:
    return [(_take_channel(whole, index), Membership(whole, index)) for index in range(whole.size("C"))]


def _take_channel(whole: Stack, index: int) -> Stack:
    """Return one channel as a stack without an axis C. No pixels are read or copied."""
    axis = whole.axes.index("C")

    def read(key: Key) -> Any:
        return whole.read((*key[:axis], index, *key[axis:]))

    data: Any
    if isinstance(whole.data, np.ndarray):
        data = np.moveaxis(whole.data, axis, 0)[index]
    else:
        data = LazyArray(whole.shape[:axis] + whole.shape[axis + 1 :], whole.dtype, read)
    names = whole.channels[index : index + 1]  # empty if the channels have no names
    name = "".join(names) or f"{whole.name} channel {index}"
    channel = replace(whole, data=data, axes=whole.axes.replace("C", ""), channels=names, name=name)
    channel = with_acquisition(channel, get_acquisition(whole).take_channel(index))
    return with_colours(channel, [get_colours(whole)[index]])
