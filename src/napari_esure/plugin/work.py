"""The background work that several widgets share: opening files, computing results and saving them.

This code runs in the worker thread, so it touches neither Qt nor the viewer. Each piece of work is a task: a generator
that yields events as it goes. Besides the package's `Progress` and `Notice`, it yields the events that are defined
here, which a widget receives in the GUI thread and shows.

A source is a `Snapshot`: an image's layers as they were when the work began, with one of its `parts` for each channel.
A layer's backing is the stack that the plugin keeps in its metadata, with any complex values.
"""

from __future__ import annotations

import functools
import math
import re
import tempfile
import uuid
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import dask.base
import numpy as np

from napari_esure.data.display import is_composite
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.io import registry, writing
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import announce_reading
from napari_esure.io.reading import open_stack
from napari_esure.plugin.channels import as_channel_layers
from napari_esure.plugin.layers import (
    BACKING_KEY,
    Backing,
    LayerData,
    Membership,
    as_layers,
    estimate_contrast_limits,
    get_full_resolution,
)
from napari_esure.plugin.snapshot import Snapshot

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.results.outcome import Outcome
    from napari_esure.results.restoration import Restoration

WidgetTask: TypeAlias = Generator[Any, None, None]  # a task whose events may be anything that a widget can show
Launch: TypeAlias = Callable[[Callable[[], WidgetTask]], None]  # `Dock.launch`, with which a control starts a task

MAX_RESULT_VALUES_IN_MEMORY = 2**30  # 4 GiB of float32; a larger result goes to a temporary file
MIN_PYRAMID_SIDE = 512  # pixels; a multiscale result is halved at least once, and then while it stays this large


@dataclass
class LatestModel:
    """The model that a Denoise widget trained last. Apply uses it if no model file is chosen."""

    denoiser: Denoiser | None = None


# There is one for the whole process, so a model that was trained in one viewer can be applied in another.
just_trained = LatestModel()


@dataclass(frozen=True)
class NewLayers:
    """The event that brings layers for the viewer.

    Attributes
    ----------
    layers : list of LayerData
        The data and the keyword arguments of each layer.
    source : Snapshot or None
        The image that they were computed from, or None if they were read from a file.
    linked : bool
        Whether they share the contrast limits of the source's layers.
    is_result : bool
        Whether they are the restored image, and not a map such as the residual or the error.
    in_place_of : napari.layers.Image or None
        A layer that is to be removed when they are added.
    """

    layers: list[LayerData]
    source: Snapshot | None = None
    linked: bool = True
    is_result: bool = True
    in_place_of: Any = None


@dataclass(frozen=True)
class Restored:
    """The event that says that an image has been restored and assessed. The `NewLayers` of its result came before.

    Attributes
    ----------
    source : Snapshot
        The noisy image.
    outcome : Outcome
        The result, with none of the original blended back in, and its estimated error.
    """

    source: Snapshot
    outcome: Outcome


@dataclass(frozen=True)
class NewMagnitude:
    """The event that brings the magnitude of complex data on another scale, linear or in decibels.

    Attributes
    ----------
    layer : napari.layers.Image
        The layer that shows the magnitude.
    backing : Backing
        The layer's new backing, whose `shown` is the new magnitude.
    contrast_limits : tuple of float
        Limits that suit the new scale.
    """

    layer: Any
    backing: Backing
    contrast_limits: tuple[float, float]


def open_file(path: Path, in_place_of: Any = None) -> WidgetTask:
    """Read a file or a folder, and yield its layers.

    `in_place_of` is a layer in which another reader has put all of the file's channels. If it is given, the new layers
    replace it, and the file must hold several channels with as many pixels in all.
    """
    stack = open_stack(path)
    yield from announce_reading(stack)
    if in_place_of is not None and not (is_composite(stack) and stack.pixels == math.prod(in_place_of.data.shape)):
        raise InputError(f"{path.name} does not say that it holds this layer's channels.")
    layers = as_channel_layers(replace(stack, name=registry.strip_suffix(path)))
    yield NewLayers(layers, in_place_of=in_place_of)


def rescale_magnitudes(layers: Sequence[tuple[Any, Backing]]) -> WidgetTask:
    """Yield for each layer the magnitude of its complex values, in decibels if the backing paired with it says so."""
    for layer, backing in layers:
        magnitudes, layer_kwargs, _ = as_layers(backing.stack, {}, decibels=backing.decibels)[-1]
        yield NewMagnitude(layer, layer_kwargs["metadata"][BACKING_KEY], estimate_contrast_limits(magnitudes))


def restore_layer(restoration: Restoration, source: Snapshot) -> WidgetTask:
    """Run a restoration, which is a model that is ready for one image. Yield its layers, and then its assessment."""
    from napari_esure.results.outcome import restore_and_assess

    def store(ready: Restoration) -> Generator[Any, None, Stack]:
        return show_stack(source, choose_result_suffix(ready), ready.result())

    # The first call of this imports many modules. It is made here, in the background, so that it does not stall the
    # window when napari first shows a plane of a lazy result.
    dask.base.get_scheduler()
    outcome = yield from restore_and_assess(restoration, store)
    yield Restored(source, outcome)


def choose_result_suffix(restoration: Restoration) -> str:
    """Return the word that is added to a layer's name to name its result, such as "denoised"."""
    return restoration.analyses[0].channel.encoding.verb


def show_stack(
    source: Snapshot, suffix: str, lazy: Stack, *, linked: bool = True, is_result: bool = True
) -> Generator[Any, None, Stack]:
    """Compute a lazy stack, yield its layers as `make_layers_like` describes them, and return the computed stack."""
    stack = yield from _compute_stack(lazy, on_disk=source.is_lazy)
    yield make_layers_like(source, stack, suffix, linked=linked, is_result=is_result)
    return stack


def _compute_stack(stack: Stack, *, on_disk: bool) -> Task[Stack]:
    """Compute a lazy stack into memory, or into a temporary file if that is asked for or the stack is too large."""
    if not on_disk and np.prod(stack.shape, dtype=float) <= MAX_RESULT_VALUES_IN_MEMORY:
        return (yield from writing.load_into_memory(stack))
    path = Path(_get_temporary_folder().name) / f"{uuid.uuid4().hex}.npy"
    yield from writing.save_stack(Guard().claim(path), stack)
    return replace(stack, data=np.load(path, mmap_mode="r"))


@functools.cache
def _get_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Return the folder for results on disk. The cache keeps it alive, so it is removed only when napari exits."""
    return tempfile.TemporaryDirectory(prefix="napari-esure-", ignore_cleanup_errors=True)


def make_layers_like(
    source: Snapshot,
    result: Stack,
    suffix: str,
    *,
    linked: bool = True,
    is_result: bool = True,
    is_interactive: bool = False,
    decibels: bool | None = None,
) -> NewLayers:
    """Describe layers for a result that have the geometry and the colours of its source's layers.

    Parameters
    ----------
    source : Snapshot
        The image that the result was computed from.
    result : Stack
        The restored image, or a map such as the residual.
    suffix : str
        The words that are added to the name of each of the source's layers.
    linked : bool
        Whether the layers share the source's contrast limits. Else they get limits of their own.
    is_result : bool
        Whether `result` is the restored image, and not a map.
    is_interactive : bool
        Whether the window waits for this call. Then only a very small result is read whole, and any other stays lazy.
    decibels : bool, optional
        Whether the magnitude of complex values is shown in decibels. By default it is shown as the source's is.
    """
    backing = source.backing
    if backing is not None and backing.stack.dtype.kind == "c" and result.dtype.kind != "c":
        linked = False  # despeckling gives an intensity, which is not on the scale of the source's magnitude
    if decibels is None:
        decibels = backing is not None and backing.decibels
    whole = replace(result, name=f"{source.name} {suffix}")
    layers = []
    for part, (stack, membership) in zip(source.parts, source.split(whole), strict=True):
        named = replace(stack, name=f"{part.name} {suffix}")
        layers += _describe_like_layer(part, named, membership, is_interactive=is_interactive, decibels=decibels)
        if not linked:
            data, layer_kwargs, _ = layers[-1]
            full_resolution = get_full_resolution(data, part.state["multiscale"])
            layer_kwargs["contrast_limits"] = estimate_contrast_limits(full_resolution)
            # One pair of limits cannot suit several channels in one layer, so napari then adapts them to each plane.
            layer_kwargs["auto_contrast"] = stack.size("C") > 1
    return NewLayers(layers, source, linked, is_result)


def _describe_like_layer(
    source: Snapshot, result: Stack, membership: Membership | None, *, is_interactive: bool, decibels: bool
) -> list[LayerData]:
    """Describe the layers for the result of a single layer: one, or two if the result is complex."""
    source_axes = source.to_stack().axes
    dropped_axis = None
    if len(result.shape) != len(source.data.shape):  # repeated exposures were merged
        dropped_axis = _find_dropped_axis(source_axes, result.axes)
    layers = as_layers(
        result,
        source.to_layer_kwargs(dropped_axis),
        decibels=decibels,
        membership=membership,
        is_interactive=is_interactive,
    )
    if dropped_axis is None and result.axes != source_axes:  # the user has corrected the axes
        for _, layer_kwargs, _ in layers:
            layer_ndim = len(layer_kwargs["axis_labels"])
            layer_kwargs["axis_labels"] = list(result.axes[:layer_ndim])
    if source.state["multiscale"]:
        data, layer_kwargs, layer_type = layers[-1]
        pyramid = _make_pyramid(data, result.axes.index("Y"))
        layers[-1] = (pyramid, {**layer_kwargs, "multiscale": True}, layer_type)
    return layers


def _find_dropped_axis(source_axes: str, result_axes: str) -> int:
    """Return the index at which the letters of the axes first differ, or 0 if they do not."""
    for index, axis in enumerate(source_axes):
        if result_axes[index : index + 1] != axis:
            return index
    return 0


def _make_pyramid(data: Any, y_axis: int) -> list[Any]:
    """Return the data, followed by views of every 2nd, 4th, ... row and column. X is the axis after Y."""
    longer_side = max(data.shape[y_axis : y_axis + 2])
    halvings = max(int(np.log2(longer_side / MIN_PYRAMID_SIDE)), 1)
    leading = (slice(None),) * y_axis
    levels = [data]
    for level in range(1, halvings + 1):
        strided = slice(None, None, 2**level)
        levels.append(data[*leading, strided, strided])
    return levels


def to_safe_file_name(name: str) -> str:
    """Return a layer's name with an underscore for anything but letters, digits and hyphens."""
    return re.sub(r"[^\w-]+", "_", name)


def save_results(results: Sequence[Snapshot], path: Path, source_count: int) -> WidgetTask:
    """Write the results of a run that began with `source_count` images.

    The result of a single image is written to `path`. Those of several are written beside it, with their layers' names
    added. These never replace a file, because the dialog has asked only about replacing `path` itself.
    """
    if not results:
        raise InputError("There is no result to save yet.")
    stacks = [result.to_stack() for result in results]
    inputs = [file for stack in stacks for file in stack.inputs]
    guard = Guard(inputs, overwrite=source_count == 1)
    paths = _name_files_beside(path, results) if source_count > 1 else [path]
    outputs = [guard.claim(each) for each in paths]
    for stack, output in zip(stacks, outputs, strict=True):
        yield from writing.save_stack(output, stack)
    yield Notice(f"Saved {', '.join(str(output.path) for output in outputs)}.")
    if len(results) < source_count:
        yield Notice(f"Only {len(results)} of the {source_count} images had been restored.", warning=True)


def _name_files_beside(path: Path, results: Sequence[Snapshot]) -> list[Path]:
    """Return `path` with each result's name before its suffix. The names are numbered if any two are the same."""
    labels = [to_safe_file_name(result.name) for result in results]
    if len(set(labels)) < len(labels):
        labels = [f"{number}_{label}" for number, label in enumerate(labels, start=1)]
    stem = registry.strip_suffix(path)
    suffix = path.name[len(stem) :]
    return [path.with_name(f"{stem}_{label}{suffix}") for label in labels]
