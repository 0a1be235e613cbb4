"""The plane in view, as far as it is restored while the work goes on."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.utils.transforms import CompositeAffine

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack
from napari_esure.plugin.layers import Snapshot, magnitude
from napari_esure.plugin.work import PREVIEW

if TYPE_CHECKING:
    from napari_esure.networks.model import Model
    from napari_esure.results.restoration import Restoration

SIDE = 768  # pixels; bounds the time that a preview takes from training


@dataclass(frozen=True)
class PreviewFrame:
    """A block of the source's stack, and the index at which it begins."""

    pixels: Array
    origin: tuple[int, ...]

    def layers(self, source: Snapshot) -> Iterator[tuple[int, Array, dict[str, Any]]]:
        """The number of each of the source's layers that it covers, its pixels, and that layer's look in this place."""
        for number, (pixels, origin) in source.frames(self.pixels, self.origin).items():
            look = source.parts[number].look()
            placed = CompositeAffine(**{name: look[name] for name in ("scale", "translate", "rotate", "shear")})
            yield number, pixels, look | {"translate": placed(origin)}


class Preview:
    """`key` is set in the GUI thread and read by the worker, which sends frames back."""

    def __init__(self, viewer: Any, source: Any, snapshot: Snapshot) -> None:
        self.viewer, self.source, self.snapshot = viewer, source, snapshot
        self.layers: dict[int, Any] = {}  # by the number of the source's
        self._shown: tuple[Model, Stack] | None = None
        self.key = self._in_view()
        viewer.dims.events.point.connect(self._follow)
        viewer.scene.camera.events.center.connect(self._follow)

    def render(self, restoration: Restoration, key: tuple[slice, ...]) -> Iterator[PreviewFrame]:
        if self._shown is None:  # kept, since it holds the planes around the one in view
            model = copy.deepcopy(restoration.model)
            self._shown = model, replace(restoration.unregistered(), model=model).result()
        model, result = self._shown
        model.load_state_dict(restoration.model.state_dict())
        for number, part in enumerate(self.snapshot.parts):
            pixels, backing = result.read(own := self.snapshot.key_in_stack(key, number)), part.backing
            if backing is not None and backing.stack.dtype.kind == "c":
                pixels = magnitude(pixels if pixels.dtype.kind == "c" else np.sqrt(pixels), backing.decibels)
            yield PreviewFrame(pixels, tuple(each.start for each in own))

    def show(self, frame: PreviewFrame) -> bool:
        """Whether this made a layer."""
        count, selected = len(self.layers), list(self.viewer.layers.selection)
        for number, pixels, look in frame.layers(self.snapshot):
            if (layer := self.layers.get(number)) is not None:
                layer.data, layer.translate = pixels, look["translate"]
            else:
                name = f"{self.snapshot.parts[number].name} preview"
                self.layers[number] = self.viewer.add_image(pixels, name=name, metadata={PREVIEW: True}, **look)
                self.viewer.layers.selection = selected
        return len(self.layers) > count

    def take(self, number: int) -> Any:
        """A layer for the result to go into. Removing one would stall the window while napari collects garbage."""
        layer = self.layers.pop(number, None)
        return layer if layer in self.viewer.layers else None

    def pause(self) -> None:
        for layer in self.layers.values():
            layer.metadata[PREVIEW] = False

    def close(self) -> None:
        self._shown = None
        self.viewer.dims.events.point.disconnect(self._follow)
        self.viewer.scene.camera.events.center.disconnect(self._follow)
        for layer in filter(None, map(self.take, [*self.layers])):
            self.viewer.layers.remove(layer)

    def _follow(self, _: Any = None) -> None:
        if self.source in self.viewer.layers and self.source.ndim == len(self.key):
            self.key = self._in_view()

    def _in_view(self) -> tuple[slice, ...]:
        dims, world = self.viewer.dims, np.array(self.viewer.dims.point, float)
        world[list(dims.to_display)] = self.viewer.scene.camera.center[-len(dims.to_display) :]
        centre = self.source.world_to_data(world[-self.source.ndim :])
        key = []
        for axis, (place, size) in enumerate(zip(centre, self.snapshot.data.shape, strict=False)):
            length = min(size, SIDE) if axis >= len(centre) - 2 else 1
            start = int(np.clip(round(place) - length // 2, 0, size - length))
            key.append(slice(start, start + length))
        return tuple(key)
