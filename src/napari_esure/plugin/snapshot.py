"""Turning a napari layer into a stack, the package's image type with named axes and a calibration.

The user may rename, change or delete a layer while work runs in the background. A widget therefore takes a `Snapshot`
of the layer when the work begins, and the worker thread uses only that. The way back, from a stack to layers, is in
`layers.py`.

A layer that the plugin has made has a backing in its metadata: the stack that it shows, with any complex values. A key
is a tuple of slices that selects part of an array.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.alpha import with_true_alpha
from napari_esure.data.axes import axes_from_names, guess_axes
from napari_esure.data.backing import find_backing_files
from napari_esure.data.spectral import find_spectral_kind
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import ANONYMOUS_NAME_KEY, with_anonymous_name
from napari_esure.io.reading import open_stack
from napari_esure.io.registry import detect_format
from napari_esure.io.series import to_name_pattern
from napari_esure.io.units import convert_step
from napari_esure.plugin.layers import (
    BACKING_KEY,
    NOISE_EDITS_KEY,
    Backing,
    Membership,
    find_membership,
    get_full_resolution,
)

# The properties that a result's layer takes from its source's, so that it lies in the same place and looks alike.
GEOMETRY_PROPERTIES = ("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels")
APPEARANCE_PROPERTIES = ("colormap", "blending", "gamma", "opacity", "contrast_limits", "rgb")

# napari shows a layer's last two axes as the plane, however short they are. `guess_axes` is told that they have this
# length in pixels, so that it takes them for Y and X too. Any length that is too long for channels would do.
NOMINAL_PLANE_SIDE = 99


@dataclass(frozen=True)
class Snapshot:
    """A layer as it was when work began. Taking one is instant, whereas `to_stack` may open a file.

    Attributes
    ----------
    data : array
        The layer's data at full resolution. They are not copied.
    state : dict
        The layer's properties, as keyword arguments of `add_image`.
    path : Path or None
        The file that napari says the layer was read from.
    """

    data: Any
    state: dict[str, Any]
    path: Path | None = None

    @classmethod
    def from_layer(cls, layer: Any) -> Snapshot:
        """Take a snapshot of an image layer."""
        data, state, _ = layer.as_layer_data_tuple()
        return cls(get_full_resolution(data, layer.multiscale), state, _find_source_path(layer))

    @property
    def name(self) -> str:
        """The layer's name."""
        return str(self.state["name"])

    @property
    def backing(self) -> Backing | None:
        """The stack behind a layer that the plugin has made, unless the layer has been given other data since."""
        backing = self._stored_backing
        return backing if backing is not None and backing.describes(self.data) else None

    @property
    def membership(self) -> Membership | None:
        """Which channel of which stack the layer shows, if the plugin has split it from one."""
        return find_membership(self.state.get("metadata", {}), self.data.shape)

    @property
    def noise_edits(self) -> str | None:
        """The values that the user gave in the Noise widget, as JSON for `NoiseSettings.by_channel`."""
        return self.state["metadata"].get(NOISE_EDITS_KEY)

    @property
    def file(self) -> Path | None:
        """The file or folder that the layer was opened from, whether by the plugin or by another reader."""
        if self.backing and self.backing.stack.files:
            return self.backing.stack.files[0]
        return self.path

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The files that the layer was read or computed from, even if its data have since been replaced."""
        inputs = [] if self.path is None else [self.path]
        inputs.extend(find_backing_files(self.data))
        if self._stored_backing is not None:
            inputs.extend(self._stored_backing.stack.inputs)
        return tuple(inputs)

    @property
    def is_lazy(self) -> bool:
        """Whether the pixels may not be in memory, as those of a dask array, a memory map or a pyramid."""
        return type(self.data) is not np.ndarray or bool(self.state.get("multiscale"))

    def to_stack(self, axes: str | None = None) -> Stack:
        """Return the layer as a stack.

        The axes are `axes` if they are given. Else they are the layer's axis labels, or those of its file, or a guess.
        The calibration too is the layer's where it has one, and else its file's.
        """
        stack = self.backing.stack if self.backing else self._describe_by_file()
        if stack is None:
            stack = self._guess_stack()

        stack = _apply_axis_labels(stack, self.state["axis_labels"]).with_axes(axes)

        scale = dict(stack.scale)
        for axis, layer_scale, unit in zip(stack.axes, self.state["scale"], self.state["units"], strict=False):
            calibrated_step = convert_step(axis, abs(layer_scale), str(unit))  # 0 if the unit is no length or time
            if calibrated_step:
                scale[axis] = calibrated_step

        inputs = (*self.inputs, *stack.derived_from)
        stack = replace(stack, name=self.name, scale=scale, images=(), derived_from=inputs)
        return _hide_patient_name(stack)

    def to_layer_kwargs(self, dropped_axis: int | None = None) -> dict[str, Any]:
        """Return the keyword arguments that make a new layer lie where this one does, and look like it.

        `dropped_axis` is the index of an axis that the new layer lacks, as when repeated exposures were merged.
        """
        kwargs = {name: self.state[name] for name in (*GEOMETRY_PROPERTIES, *APPEARANCE_PROPERTIES)}
        if dropped_axis is None:
            return kwargs
        for name in ("scale", "translate", "units", "axis_labels"):
            kwargs[name] = [*kwargs[name][:dropped_axis], *kwargs[name][dropped_axis + 1 :]]
        for name in ("rotate", "affine"):
            kwargs[name] = _delete_row_and_column(kwargs[name], dropped_axis)
        # napari gives only the upper triangle of the shear matrix.
        shear = np.eye(len(self.state["scale"]))
        shear[np.triu_indices(len(shear), k=1)] = kwargs["shear"]
        kwargs["shear"] = _delete_row_and_column(shear, dropped_axis)
        return kwargs

    # The next four relate a stack to its layers. Here there is one layer. `channels.Composite`, which has a layer for
    # each channel, overrides them.

    @property
    def parts(self) -> tuple[Snapshot, ...]:
        """A snapshot of each layer."""
        return (self,)

    def split(self, result: Stack) -> list[tuple[Stack, Membership | None]]:
        """Return for each layer its part of a result, and which channel of the result that is."""
        return [(result, None)]

    def to_stack_key(self, key: Sequence[slice], layer_index: int = 0) -> tuple[slice, ...]:
        """Return the slices of the stack that hold what `key` selects in one of the layers."""
        if self.state["rgb"]:
            return (*key, slice(0, self.data.shape[-1]))
        return tuple(key)

    def split_block(self, pixels: Any, origin: Sequence[int]) -> dict[int, tuple[Any, tuple[int, ...]]]:
        """Divide a block of the stack, whose first pixel has the index `origin`, among the layers.

        Return, by the index of each layer that it covers, that layer's pixels and their origin in the layer.
        """
        layer_ndim = len(self.state["scale"])
        return {0: (pixels, tuple(origin[:layer_ndim]))}

    @property
    def _stored_backing(self) -> Backing | None:
        """The backing in the metadata, even if it was copied from another layer or the data have been replaced."""
        return self.state.get("metadata", {}).get(BACKING_KEY)

    def _guess_stack(self) -> Stack:
        """Return the data as a stack whose axes are guessed from its shape."""
        plane_shape: tuple[int, ...] = (NOMINAL_PLANE_SIDE, NOMINAL_PLANE_SIDE)
        if self.state["rgb"]:
            plane_shape = (*plane_shape, 3)
        leading_shape = tuple(self.data.shape)[: -len(plane_shape)]
        axes = guess_axes(leading_shape + plane_shape)
        return with_true_alpha(Stack(self.data, axes, name=self.name, guessed=True))

    def _describe_by_file(self) -> Stack | None:
        """Return the data with the axes and the calibration of their file, or None if there is no file to read.

        When napari splits one of the plugin's layers, each new layer inherits its backing. That stack then takes the
        place of a file.
        """
        with contextlib.suppress(InputError):  # the package cannot read this file, so the layer is all there is
            if self.path is not None:
                return self._describe_by(open_stack(self.path))
            if self._stored_backing is not None:
                return self._describe_by(self._stored_backing.stack)
        return None

    def _describe_by(self, original: Stack) -> Stack:
        """Return the data with the description of the stack that they came from, or with a guess if it does not fit."""
        for dropped_axis in ("", "C"):  # the layer may be the whole stack, or one of its channels
            axes = "".join(axis for axis in original.axes if axis != dropped_axis)
            shape = tuple(size for axis, size in zip(original.axes, original.shape, strict=True) if axis in axes)
            if shape == tuple(self.data.shape):
                return replace(original, data=self.data, axes=axes)
        # napari may have stacked several files. It names only the first, but no output may replace any of them.
        series = [] if self.path is None else _list_files_numbered_like(self.path)
        return replace(self._guess_stack(), derived_from=(*original.inputs, *series))


def _apply_axis_labels(stack: Stack, labels: Sequence[object]) -> Stack:
    """Return the stack with the axes that a layer's labels name, if they name all of them and end with the plane."""
    letters, is_guess = axes_from_names(labels, stack.shape[: len(labels)])
    if is_guess or not letters.endswith("YX"):
        return stack
    rgb_axis = stack.axes[len(letters) :]  # napari has no label for it
    stack = stack.with_axes(letters + rgb_axis)
    kinds = [find_spectral_kind(label) for label in labels]
    return stack.with_spectral_kinds(kinds) if any(kinds) else stack


def _find_source_path(layer: Any) -> Path | None:
    """Return the file that a layer was read from. For a duplicate, that is the file of its original."""
    while layer.source.path is None and layer.source.parent is not None:
        parent = layer.source.parent()  # a weak reference
        if parent is None:
            break
        layer = parent
    return Path(layer.source.path) if layer.source.path else None


def _list_files_numbered_like(path: Path) -> list[Path]:
    """Return the files beside `path` whose names differ from its own only in their digits."""
    return [other for other in path.parent.glob(f"*{path.suffix}") if to_name_pattern(other) == to_name_pattern(path)]


def _delete_row_and_column(matrix: Any, index: int) -> Any:
    return np.delete(np.delete(matrix, index, axis=0), index, axis=1)


def _hide_patient_name(stack: Stack) -> Stack:
    """Give a stack that comes from DICOM an anonymous name, as the command line does.

    A layer is named after its file, which is often named after the patient; and a stack's name goes into records,
    reports and headers.
    """
    if ANONYMOUS_NAME_KEY in stack.extras:
        return with_anonymous_name(stack, stack.extras[ANONYMOUS_NAME_KEY])
    if any(detect_format(path) == "dicom" for path in stack.inputs):  # another plugin's reader opened it
        return with_anonymous_name(stack, "DICOM image")
    return stack
