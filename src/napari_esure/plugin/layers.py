"""From layers to stacks, and back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import dask.array
import numpy as np

from napari_esure.data.alpha import with_true_alpha
from napari_esure.data.array_types import Array
from napari_esure.data.axes import LETTERS, guess_axes
from napari_esure.data.backing import files_behind
from napari_esure.data.lazy import move_plane_last
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.common import ANONYMOUS_NAME, with_anonymous_name
from napari_esure.io.reading import open_stack
from napari_esure.io.registry import format_of
from napari_esure.io.series import pattern
from napari_esure.io.units import step

LayerData: TypeAlias = tuple[Any, dict[str, Any], str]
BACKING = "napari_esure"  # in a layer's metadata: what napari itself cannot hold
EDITS = "napari_esure_noise"  # likewise: the values from the Noise widget, as NoiseSettings.by_channel
MAX_IN_MEMORY, MAX_AT_ONCE = 2**28, 2**20  # values; the second are computed within some tens of milliseconds
GEOMETRY = ("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels")
APPEARANCE = ("colormap", "blending", "gamma", "opacity", "contrast_limits")


class Member(NamedTuple):
    """A layer's place in a composite."""

    whole: Stack
    number: int


@dataclass(frozen=True, repr=False)
class Backing:
    """The stack that a layer shows, as long as the layer's data are still `shown`."""

    stack: Stack
    shown: Any
    decibels: bool = False
    is_phase: bool = False
    member: Member | None = None

    def __deepcopy__(self, memo: Any) -> Backing:
        return self


def member_of(metadata: dict[str, Any], shape: Sequence[int]) -> Member | None:
    """napari copies the metadata to projections and the like, which are no longer channels of that image."""
    member = getattr(metadata.get(BACKING), "member", None)
    return member if member and tuple(shape) == metadata[BACKING].shown.shape else None


def full_resolution(data: Any, multiscale: bool) -> Any:
    return data[0] if multiscale else data


@dataclass(frozen=True)
class Snapshot:
    """A layer as it was when work began. Making one is instant, and `stack` is for the worker."""

    data: Any
    state: dict[str, Any]
    path: Path | None = None

    @classmethod
    def from_layer(cls, layer: Any) -> Snapshot:
        data, state, _ = layer.as_layer_data_tuple()
        origin = layer
        while origin.source.path is None and (parent := origin.source.parent and origin.source.parent()):
            origin = parent  # of a duplicate
        return cls(full_resolution(data, layer.multiscale), state, origin.source.path and Path(origin.source.path))

    @property
    def name(self) -> str:
        return str(self.state["name"])

    @property
    def backing(self) -> Backing | None:
        backing: Backing | None = self.state.get("metadata", {}).get(BACKING)
        return backing if backing is not None and backing.shown is self.data else None

    @property
    def member(self) -> Member | None:
        return member_of(self.state.get("metadata", {}), self.data.shape)

    @property
    def edits(self) -> str | None:
        return self.state["metadata"].get(EDITS)

    @property
    def file(self) -> Path | None:
        return self.backing.stack.files[0] if self.backing and self.backing.stack.files else self.path

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The files that it was read or computed from, even if its data have since been replaced."""
        backing = self.state.get("metadata", {}).get(BACKING)
        return (*filter(None, [self.path]), *files_behind(self.data), *(backing.stack.inputs if backing else ()))

    @property
    def is_lazy(self) -> bool:
        return type(self.data) is not np.ndarray or bool(self.state.get("multiscale"))

    def stack(self, axes: str | None = None) -> Stack:
        """Axes and calibration come from the layer where it has them, and else from its file."""
        stack = self.backing.stack if self.backing else self._described_by_file() or self._guessed()
        labelled = "".join(LETTERS.get(str(label).lower(), "?") for label in self.state["axis_labels"])
        if "?" not in labelled and labelled.endswith("YX"):
            stack = stack.with_axes(labelled + stack.axes[len(labelled) :])
        stack = stack.with_axes(axes)
        steps = zip(stack.axes, self.state["scale"], self.state["units"], strict=False)
        scale = {axis: size for axis, value, unit in steps if (size := step(axis, abs(value), str(unit)))}
        inputs = (*self.inputs, *stack.derived_from)
        stack = replace(stack, name=self.name, scale={**stack.scale, **scale}, images=(), derived_from=inputs)
        return _hide_patient_name(stack)

    # A composite overrides these.

    @property
    def parts(self) -> tuple[Snapshot, ...]:
        """One for each layer."""
        return (self,)

    def split(self, result: Stack) -> list[tuple[Stack, Member | None]]:
        """For each layer, its share of a result."""
        return [(result, None)]

    def key_in_stack(self, key: Sequence[slice], number: int = 0) -> tuple[slice, ...]:
        """Of a key in one of the layers."""
        return (*key, *[slice(0, self.data.shape[-1])] * self.state["rgb"])

    def frames(self, pixels: Any, origin: Sequence[int]) -> dict[int, tuple[Any, tuple[int, ...]]]:
        """By the number of each layer, its share of a block of the stack, and the index at which that begins."""
        return {0: (pixels, tuple(origin[: len(self.state["scale"])]))}

    def _guessed(self) -> Stack:
        shape = tuple(self.data.shape)
        tail = (99, 99, 3) if self.state["rgb"] else (99, 99)  # the plane is the one that napari shows
        return with_true_alpha(Stack(self.data, guess_axes(shape[: -len(tail)] + tail), name=self.name, guessed=True))

    def _described_by_file(self) -> Stack | None:
        """A layer that was split from one of ours inherits its stack, which describes it as well."""
        inherited = self.state.get("metadata", {}).get(BACKING)
        if self.path is None and inherited is None:
            return None
        with contextlib.suppress(InputError):  # then the layer is all there is
            header = inherited.stack if self.path is None else open_stack(self.path)
            for dropped in ("", "C"):  # a layer may be one channel of its file
                kept = [(a, n) for a, n in zip(header.axes, header.shape, strict=True) if a != dropped]
                axes, shape = zip(*kept, strict=True)
                if shape == tuple(self.data.shape):
                    return replace(header, data=self.data, axes="".join(axes))
            # Of files that it opened as a stack, napari names only the first.
            siblings = self.path.parent.glob(f"*{self.path.suffix}") if self.path else ()
            others = [path for path in siblings if self.path and pattern(path) == pattern(self.path)]
            return replace(self._guessed(), derived_from=(*header.inputs, *others))
        return None

    def look(self, dropped: int | None = None) -> dict[str, Any]:
        """The arguments that make a layer look like this one, less an axis that was merged away."""
        look = {name: self.state[name] for name in (*GEOMETRY, *APPEARANCE, "rgb")}
        if dropped is not None:
            for name in ("scale", "translate", "units", "axis_labels"):
                look[name] = [*look[name][:dropped], *look[name][dropped + 1 :]]
            for name in ("rotate", "affine"):
                look[name] = np.delete(np.delete(look[name], dropped, 0), dropped, 1)
            shear = np.eye(len(self.state["scale"]))
            shear[np.triu_indices(len(shear), 1)] = look["shear"]
            look["shear"] = np.delete(np.delete(shear, dropped, 0), dropped, 1)
        return look


def _hide_patient_name(stack: Stack) -> Stack:
    """Rename a stack that comes from DICOM as the command line names it.

    A layer is named after its file, which is often named after the patient; and a stack's name goes into records,
    reports and headers.
    """
    if ANONYMOUS_NAME in stack.extras:
        return with_anonymous_name(stack, stack.extras[ANONYMOUS_NAME])
    if any(format_of(path) == "dicom" for path in stack.inputs):  # another reader has laid it out in its own way
        return with_anonymous_name(stack, "DICOM image")
    return stack


def magnitude(values: Array, decibels: bool) -> Array:
    return np.asarray(20 * np.log10(np.abs(values) + 1e-20) if decibels else np.abs(values), np.float32)


def contrast_of(data: Any) -> tuple[float, float]:
    """From the middle of the middle plane."""
    plane = (slice(max(n // 2 - 256, 0), n // 2 + 256) for n in data.shape[-2:])
    middle = np.asarray(data[*(n // 2 for n in data.shape[:-2]), *plane], float)
    finite = middle[np.isfinite(middle)]
    low, high = np.quantile(finite, [0.002, 0.998]).tolist() if finite.size else (0, 1)
    return (low, high) if high > low else (low, low + 1)


def _viewable(stack: Stack, is_lazy: bool, convert: Any = None) -> Any:
    """In memory if it is small or is there already, and else read a plane at a time."""
    if convert is None and isinstance(stack.data, np.ndarray):
        return stack.data
    convert = convert or np.asarray
    dtype = convert(np.ones(1, stack.dtype)).dtype
    lazy = LazyArray(stack.shape, dtype, lambda key: convert(stack.read(key)))
    if math.prod(stack.shape) <= (MAX_AT_ONCE if is_lazy else MAX_IN_MEMORY // 16):
        return lazy[:]
    chunks = tuple(min(n, 4096) if axis in "YXS" else 1 for axis, n in zip(stack.axes, stack.shape, strict=True))
    return dask.array.from_array(lazy, chunks, name=False, fancy=False, meta=np.empty((0,) * len(chunks), dtype))


def as_layers(
    stack: Stack,
    look: dict[str, Any] | None = None,
    decibels: bool = False,
    member: Member | None = None,
    is_lazy: bool = False,
) -> list[LayerData]:
    """One layer; or, for complex data, a hidden phase and a magnitude, with the complex values behind both."""
    if look is None:
        stack = move_plane_last(stack)  # napari shows the last two axes
        rgb = stack.size("S") > 2
        axes = stack.axes[: -1 if rgb else None]
        units = [{"s": "second", "um": "micrometer"}.get(stack.units.get(axis, ""), "pixel") for axis in axes]
        look = {"rgb": rgb, "axis_labels": [*axes], "scale": [stack.scale.get(a, 1) for a in axes], "units": units}

    def layer(shown: Any, name: str, is_phase: bool = False, **more: Any) -> LayerData:
        backing = Backing(stack, shown, decibels, is_phase, member)
        return shown, {**look, "name": name, "metadata": {BACKING: backing}, **more}, "image"

    if stack.dtype.kind != "c":
        stack = replace(stack, data=_viewable(stack, is_lazy))  # so that edits to the layer count
        return [layer(stack.data, stack.name)]
    phase: dict[str, Any] = {"colormap": "twilight", "contrast_limits": (-np.pi, np.pi), "visible": False}
    return [
        layer(_viewable(stack, is_lazy, np.angle), f"{stack.name} phase", is_phase=True, **phase),
        layer(_viewable(stack, is_lazy, lambda values: magnitude(values, decibels)), stack.name),
    ]
