"""Finding the napari layers that show the channels of one image, which together are called a composite.

napari does not record which layers belong together. A layer that the plugin has made has its membership in its
metadata: which channel of which stack it shows. Layers from other readers are recognised by the way in which napari
splits an image: into consecutive layers of one shape, each in another colour and added to those below it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from napari.layers import Image

from napari_esure.plugin.layers import Membership, find_membership


def find_composite(layer: Any, layers: Sequence[Any]) -> list[Any]:
    """Return those of `layers` that show channels of the same image as `layer`, itself included, in channel order."""
    if not _may_be_channel_with(layer, layer):  # it is an RGB image, or no image at all
        return [layer]
    membership = _get_membership(layer)
    if membership is not None:
        return _find_by_membership(layer, membership, layers)
    return _find_by_appearance(layer, layers)


def _find_by_membership(layer: Any, membership: Membership, layers: Sequence[Any]) -> list[Any]:
    """Return a layer for each channel of the stack that the plugin has split `layer` from."""
    by_channel = {}
    # A channel has several layers if it was duplicated. Later entries overwrite earlier ones, so `layer` itself is
    # preferred, and else the lowest in napari's list.
    for other in [*reversed(layers), layer]:
        if _may_be_channel_with(other, layer):
            other_membership = _get_membership(other)
            if other_membership is not None and other_membership.whole is membership.whole:
                by_channel[other_membership.channel] = other
    return [by_channel[channel] for channel in sorted(by_channel)]


def _find_by_appearance(layer: Any, layers: Sequence[Any]) -> list[Any]:
    """Return the run of consecutive layers, with `layer` in it, that looks like the channels of one image."""
    runs: list[list[Any]] = [[]]
    for other in layers:
        if not _may_be_channel_with(other, layer) or _get_membership(other) is not None:
            runs.append([])
        elif _continues_run(other, runs[-1]):
            runs[-1].append(other)
        else:
            runs.append([other])
    return next((run for run in runs if layer in run), [layer])


def _continues_run(layer: Any, run: Sequence[Any]) -> bool:
    """Return whether a layer looks like one more channel of the image that the layers in `run` show."""
    if not run:
        return False
    return bool(
        layer.blending == "additive"
        and layer.dtype == run[0].dtype
        and layer.source.path == run[0].source.path
        and all(layer.colormap.name != other.colormap.name for other in run)
    )


def _may_be_channel_with(other: Any, layer: Any) -> bool:
    """Return whether `other` is a non-RGB image with the shape of `layer`, and its position or a membership."""
    if not isinstance(other, Image) or other.rgb or other.data.shape != layer.data.shape:
        return False
    if np.array_equal(other.scale, layer.scale) and np.array_equal(other.translate, layer.translate):
        return True
    return _get_membership(other) is not None  # the user may have shifted a known channel to align it


def _get_membership(layer: Any) -> Membership | None:
    return find_membership(layer.metadata, layer.data.shape)
