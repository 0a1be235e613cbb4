"""The background work that several widgets share. Nothing here touches Qt or the viewer."""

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
from napari_esure.io.inputs import reading_notices
from napari_esure.io.reading import open_stack
from napari_esure.plugin.channels import opened
from napari_esure.plugin.layers import (
    BACKING,
    MAX_IN_MEMORY,
    Backing,
    LayerData,
    Member,
    Snapshot,
    as_layers,
    contrast_of,
    full_resolution,
)

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.results.outcome import Outcome
    from napari_esure.results.restoration import Restoration

Job: TypeAlias = Generator[Any, None, None]
Launch: TypeAlias = Callable[[Callable[[], Job]], None]  # `Dock.launch`, with which a control starts work
PREVIEW = "napari_esure_preview"  # in a preview's metadata: whether its work is still running
UNSAFE = r"[^\w-]+"  # in a file name


@dataclass
class LatestModel:
    """The model that a Denoise widget trained last. Apply uses it if no model file is chosen."""

    denoiser: Denoiser | None = None


# There is one for the whole process, so a model that was trained in one viewer can be applied in another.
just_trained = LatestModel()


@dataclass(frozen=True)
class NewLayers:
    layers: list[LayerData]
    source: Snapshot | None = None
    linked: bool = True
    is_result: bool = True  # and not a residual or an error map
    in_place_of: Any = None


@dataclass(frozen=True)
class Restored:
    """At full strength. Its layers have come before."""

    source: Snapshot
    outcome: Outcome


@dataclass(frozen=True)
class NewView:
    layer: Any
    backing: Backing
    limits: tuple[float, float]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Removed when napari exits."""
    return tempfile.TemporaryDirectory(prefix="napari-esure-", ignore_cleanup_errors=True)


def compute_stack(stack: Stack, on_disk: bool) -> Task[Stack]:
    """In memory, or on disk if the input was not in memory either."""
    if not on_disk and np.prod(stack.shape, dtype=float) <= 4 * MAX_IN_MEMORY:
        return (yield from writing.load_into_memory(stack))
    path = Path(_scratch().name) / f"{uuid.uuid4().hex}.npy"
    yield from writing.save_stack(Guard().claim(path), stack)
    return replace(stack, data=np.load(path, mmap_mode="r"))


def make_layers_like(
    source: Snapshot,
    result: Stack,
    suffix: str,
    linked: bool = True,
    is_result: bool = True,
    is_lazy: bool = False,
    decibels: bool | None = None,
) -> NewLayers:
    """A result with its source's geometry and colours; and its contrast too, if `linked`."""
    backing, layers = source.backing, []
    linked &= not (backing is not None and backing.stack.dtype.kind == "c" and result.dtype.kind != "c")
    decibels = bool(backing and backing.decibels) if decibels is None else decibels
    whole = replace(result, name=f"{source.name} {suffix}")
    for part, (stack, member) in zip(source.parts, source.split(whole), strict=True):
        layers += _like(part, replace(stack, name=f"{part.name} {suffix}"), member, is_lazy, decibels)
        data, look, _ = layers[-1]
        if not linked:
            look["contrast_limits"] = contrast_of(full_resolution(data, part.state["multiscale"]))
            look["auto_contrast"] = stack.size("C") > 1  # one layer has one contrast, which cannot suit all channels
    return NewLayers(layers, source, linked, is_result)


def _like(source: Snapshot, result: Stack, member: Member | None, is_lazy: bool, decibels: bool) -> list[LayerData]:
    merged_away = len(source.data.shape) - len(result.shape)
    axes = source.stack().axes
    dropped = next((p for p, axis in enumerate(axes) if result.axes[p : p + 1] != axis), 0) if merged_away else None
    layers = as_layers(result, source.look(dropped), decibels, member, is_lazy)
    if dropped is None and result.axes != axes:  # the user corrected them
        for _, look, _ in layers:
            look["axis_labels"] = [*result.axes[: len(look["axis_labels"])]]
    if source.state["multiscale"]:
        (data, look, kind), y = layers[-1], result.axes.index("Y")
        steps = [2**level for level in range(1 + max(int(np.log2(max(data.shape[y : y + 2]) / 512)), 1))]
        levels = [data, *(data[(slice(None),) * y + (slice(None, None, step),) * 2] for step in steps[1:])]
        layers[-1] = levels, {**look, "multiscale": True}, kind
    return layers


def show_stack(source: Snapshot, suffix: str, lazy: Stack, **how: bool) -> Generator[Any, None, Stack]:
    stack = yield from compute_stack(lazy, source.is_lazy)
    yield make_layers_like(source, stack, suffix, **how)
    return stack


def restore_layer(restoration: Restoration, source: Snapshot) -> Job:
    from napari_esure.results import outcome

    def store(ready: Restoration) -> Generator[Any, None, Stack]:
        return show_stack(source, ready.analyses[0].channel.encoding.verb, ready.result())

    dask.base.get_scheduler()  # its first call imports a lot, which would stall the window at the first lazy plane
    yield Restored(source, (yield from outcome.restore_and_assess(restoration, store)))


def open_file(path: Path, in_place_of: Any = None) -> Job:
    stack = open_stack(path)
    yield from reading_notices(stack)
    if in_place_of is not None and not (is_composite(stack) and stack.pixels == math.prod(in_place_of.data.shape)):
        raise InputError(f"{path.name} does not say that it holds this layer's channels.")
    yield NewLayers(opened(replace(stack, name=registry.stem(path))), in_place_of=in_place_of)


def save_results(results: Sequence[Snapshot], path: Path, expected: int) -> Job:
    """Several go beside `path`, under their layers' names. The dialog has asked only about replacing `path` itself."""
    if not results:
        raise InputError("There is no result to save yet.")
    stacks = [result.stack() for result in results]
    guard, stem = Guard((file for stack in stacks for file in stack.inputs), expected == 1), registry.stem(path)
    labels = [re.sub(UNSAFE, "_", result.name) for result in results]
    labels = labels if len(set(labels)) == len(labels) else [f"{n}_{label}" for n, label in enumerate(labels, 1)]
    names = [f"{stem}_{label}{path.name[len(stem) :]}" for label in labels]
    outputs = [guard.claim(path.with_name(name) if expected > 1 else path) for name in names]
    for stack, output in zip(stacks, outputs, strict=True):
        yield from writing.save_stack(output, stack)
    yield Notice(f"Saved {', '.join(str(output.path) for output in outputs)}.")
    if len(results) < expected:
        yield Notice(f"Only {len(results)} of the {expected} images had been restored.", True)


def change_view(layers: Sequence[tuple[Any, Backing]]) -> Job:
    for layer, backing in layers:
        shown, look, _ = as_layers(backing.stack, {}, backing.decibels)[-1]
        yield NewView(layer, look["metadata"][BACKING], contrast_of(shown))
