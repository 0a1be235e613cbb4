"""The live preview of a result, which the Denoise and Reconstruct widgets show while their work goes on.

Restoring a whole stack again and again would take too long, so the preview covers only the middle of the view, in the
plane that the user is looking at. It follows the camera and the sliders.

The source is a snapshot of the image that is being restored. It has one layer, or one for each channel, which are its
`parts`. A key is a tuple of slices that selects part of an array.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.utils.transforms import CompositeAffine

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack
from napari_esure.plugin.layers import PREVIEW_KEY, magnitude
from napari_esure.plugin.snapshot import Snapshot

if TYPE_CHECKING:
    from napari_esure.networks.model import Model
    from napari_esure.results.restoration import Restoration

MAX_PREVIEW_SIDE = 768  # pixels; bounds the time that a preview takes from training


@dataclass(frozen=True)
class PreviewFrame:
    """The event that brings new pixels for a preview.

    Attributes
    ----------
    pixels : array
        A block of the result, with all the axes of the source's stack.
    origin : tuple of int
        The index in that stack of the block's first pixel.
    """

    pixels: Array
    origin: tuple[int, ...]

    def split_into_layers(self, source: Snapshot) -> Iterator[tuple[int, Array, dict[str, Any]]]:
        """Divide the block among the source's layers, of which there is one for each channel of a composite.

        Yield the index of each layer that it covers, the pixels for that layer, and the keyword arguments of
        `add_image` that put them over the same pixels of that layer.
        """
        for index, (pixels, origin) in source.split_block(self.pixels, self.origin).items():
            layer_kwargs = source.parts[index].to_layer_kwargs()
            geometry = {name: layer_kwargs[name] for name in ("scale", "translate", "rotate", "shear")}
            data_to_physical = CompositeAffine(**geometry)
            yield index, pixels, layer_kwargs | {"translate": data_to_physical(origin)}


class Preview:
    """The layers of a preview, and the part of the image that they are to show.

    `render` runs in the worker thread, and all other methods run in the GUI thread.

    Attributes
    ----------
    snapshot : Snapshot
        The image that is being restored.
    layers : dict
        The preview's layers, by the index of the source's layer that each belongs to.
    key : tuple of slice
        The part of the source's layer that is in view. The GUI thread sets it, and the worker thread reads it.
    """

    def __init__(self, viewer: Any, source_layer: Any, snapshot: Snapshot) -> None:
        self.viewer = viewer
        self.snapshot = snapshot
        self.layers: dict[int, Any] = {}
        self._source_layer = source_layer
        self._model_and_result: tuple[Model, Stack] | None = None
        self.key = self._find_key_in_view()
        viewer.dims.events.point.connect(self._follow_view)
        viewer.scene.camera.events.center.connect(self._follow_view)

    def render(self, restoration: Restoration, key: tuple[slice, ...]) -> Iterator[PreviewFrame]:
        """Restore the part `key` of each layer with the restoration's present weights, and yield it."""
        if self._model_and_result is None:
            # The lazy result is made once, since it caches the planes around the one in view. It has its own copy of
            # the model, into which each call loads the latest weights.
            model = copy.deepcopy(restoration.model)
            result = replace(restoration.without_registration(), model=model).live_result()
            self._model_and_result = (model, result)
        model, result = self._model_and_result
        model.load_state_dict(restoration.model.state_dict())
        for index, part in enumerate(self.snapshot.parts):
            stack_key = self.snapshot.to_stack_key(key, index)
            pixels = result.read(stack_key)
            backing = part.backing  # the stack behind the layer, which has any complex values
            if backing is not None and backing.stack.dtype.kind == "c":
                if pixels.dtype.kind != "c":  # despeckling gives an intensity, but the layer shows an amplitude
                    pixels = np.sqrt(pixels)
                pixels = magnitude(pixels, backing.decibels)
            yield PreviewFrame(pixels, origin=tuple(extent.start for extent in stack_key))

    def show(self, frame: PreviewFrame) -> bool:
        """Put a frame's pixels in the viewer, and return whether a layer had to be added for them."""
        has_added_layer = False
        selected = list(self.viewer.layers.selection)
        for index, pixels, layer_kwargs in frame.split_into_layers(self.snapshot):
            layer = self.layers.get(index)
            if layer is not None:
                layer.data = pixels
                layer.translate = layer_kwargs["translate"]
            else:
                name = f"{self.snapshot.parts[index].name} preview"
                metadata = {PREVIEW_KEY: True}
                self.layers[index] = self.viewer.add_image(pixels, name=name, metadata=metadata, **layer_kwargs)
                self.viewer.layers.selection = selected  # napari selects each new layer
                has_added_layer = True
        return has_added_layer

    def take_layer(self, index: int) -> Any:
        """Give up one of the preview's layers and return it, or return None if it is not in the viewer.

        The result goes into that layer, because removing one would stall the window while napari collects garbage.
        """
        layer = self.layers.pop(index, None)
        return layer if layer in self.viewer.layers else None

    def pause(self) -> None:
        """Mark the layers as those of work that has stopped, so that another widget's result may hide them."""
        for layer in self.layers.values():
            layer.metadata[PREVIEW_KEY] = False

    def close(self) -> None:
        """Stop following the view, and remove the preview's layers."""
        self._model_and_result = None
        self.viewer.dims.events.point.disconnect(self._follow_view)
        self.viewer.scene.camera.events.center.disconnect(self._follow_view)
        for index in list(self.layers):
            layer = self.take_layer(index)
            if layer is not None:
                self.viewer.layers.remove(layer)

    def _follow_view(self, _: Any = None) -> None:
        if self._source_layer in self.viewer.layers and self._source_layer.ndim == len(self.key):
            self.key = self._find_key_in_view()

    def _find_key_in_view(self) -> tuple[slice, ...]:
        """Return the slices of the source's layer that select the plane in view, around the centre of the canvas."""
        dims = self.viewer.dims
        world_centre = np.array(dims.point, float)
        world_centre[list(dims.displayed)] = self.viewer.scene.camera.center[-len(dims.displayed) :]
        centre = self._source_layer.world_to_data(world_centre[-self._source_layer.ndim :])
        key = []
        for axis, (position, size) in enumerate(zip(centre, self.snapshot.data.shape, strict=False)):
            is_in_plane = axis >= len(centre) - 2
            length = min(size, MAX_PREVIEW_SIDE) if is_in_plane else 1
            start = int(np.clip(round(position) - length // 2, 0, size - length))
            key.append(slice(start, start + length))
        return tuple(key)
