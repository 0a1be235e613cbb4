"""The background work that several widgets share. Nothing here touches Qt or the viewer."""

from __future__ import annotations

import functools
import re
import tempfile
import uuid
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
from napari_esure.io import formats, writing
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import reading_notices
from napari_esure.io.reading import open_stack
from napari_esure.plugin.layers import BACKING, MOST_IN_MEMORY, Backing, LayerData, Snapshot, as_layers

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
    from napari_esure.inference.outcome import Outcome
    from napari_esure.inference.restoration import Restoration

Job: TypeAlias = Generator[Any, None, None]
PREVIEW = "napari_esure_preview"
UNSAFE = r"[^\w-]+"  # in a file name
just_trained: list[Denoiser] = []  # the latest model, for the Apply widget


@dataclass(frozen=True)
class NewLayers:
    layers: list[LayerData]
    source: Snapshot | None = None
    linked: bool = True
    is_result: bool = True  # and not a residual or an error map


@dataclass(frozen=True)
class NewView:
    layer: Any
    backing: Backing
    limits: tuple[float, float]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Removed when napari exits."""
    return tempfile.TemporaryDirectory(prefix="napari-esure-", ignore_cleanup_errors=True)


def computed(stack: Stack, on_disk: bool) -> Work[Stack]:
    """In memory, or on disk if the input was not in memory either."""
    if not on_disk and np.prod(stack.shape, dtype=float) <= 4 * MOST_IN_MEMORY:
        return (yield from writing.in_memory(stack))
    path = Path(_scratch().name) / f"{uuid.uuid4().hex}.npy"
    yield from writing.saving(Guard().claim(path), stack)
    return replace(stack, data=np.load(path, mmap_mode="r"))


def contrast_of(data: Any) -> tuple[float, float]:
    """From the middle of the middle plane."""
    plane = (slice(max(n // 2 - 256, 0), n // 2 + 256) for n in data.shape[-2:])
    middle = np.asarray(data[*(n // 2 for n in data.shape[:-2]), *plane])
    finite = middle[np.isfinite(middle)]
    low, high = np.quantile(finite, [0.002, 0.998]).tolist() if finite.size else (0, 1)
    return (low, high) if high > low else (low, low + 1)


def shown_like(source: Snapshot, result: Stack, suffix: str, linked: bool = True, is_result: bool = True) -> NewLayers:
    """A result with its source's geometry; and its contrast too, if `linked`."""
    merged_away = len(source.data.shape) - len(result.shape)
    axes = source.stack().axes
    dropped = next((p for p, axis in enumerate(axes) if result.axes[p : p + 1] != axis), 0) if merged_away else None
    backing, named = source.backing, replace(result, name=f"{source.name} {suffix}")
    layers = as_layers(named, source.look(dropped), bool(backing and backing.decibels))
    if dropped is None and result.axes != axes:  # the user corrected them
        for _, look, _ in layers:
            look["axis_labels"] = [*result.axes[: len(look["axis_labels"])]]
    data, look, kind = layers[-1]
    lost_phase = backing is not None and backing.stack.dtype.kind == "c" and result.dtype.kind != "c"
    if lost_phase or not linked:
        linked, look["contrast_limits"] = False, contrast_of(data)
    if source.state["multiscale"]:
        y = result.axes.index("Y")
        steps = [2**level for level in range(1 + max(int(np.log2(max(data.shape[y : y + 2]) / 512)), 1))]
        levels = [data, *(data[(slice(None),) * y + (slice(None, None, step),) * 2] for step in steps[1:])]
        layers[-1] = levels, {**look, "multiscale": True}, kind
    return NewLayers(layers, source, linked, is_result)


def showing(source: Snapshot, suffix: str, lazy: Stack, **how: bool) -> Generator[Any, None, Stack]:
    stack = yield from computed(lazy, source.is_lazy)
    yield shown_like(source, stack, suffix, **how)
    return stack


def restoring(restoration: Restoration, source: Snapshot) -> Generator[Any, None, Outcome]:
    from napari_esure.inference import outcome

    store = functools.partial(showing, source, restoration.surveys[0].channel.encoding.verb)
    return (yield from outcome.restoring(restoration, store))


def opening(path: Path) -> Job:
    stack = open_stack(path)
    yield from reading_notices(stack)
    yield NewLayers(as_layers(replace(stack, name=formats.stem(path))))


def saving(results: Sequence[Snapshot], path: Path, expected: int) -> Job:
    """Several go beside `path`, under their layers' names. The dialog has asked only about replacing `path` itself."""
    if not results:
        raise InputError("There is no result to save yet.")
    stacks = [result.stack() for result in results]
    guard, stem = Guard((file for stack in stacks for file in stack.inputs), expected == 1), formats.stem(path)
    names = [f"{stem}_{re.sub(UNSAFE, '_', result.name)}{path.name[len(stem) :]}" for result in results]
    outputs = [guard.claim(path.with_name(name) if expected > 1 else path) for name in names]
    for stack, output in zip(stacks, outputs, strict=True):
        yield from writing.saving(output, stack)
    yield Notice(f"Saved {', '.join(str(output.path) for output in outputs)}.")
    if len(results) < expected:
        yield Notice(f"Only {len(results)} of the {expected} layers had been restored.", True)


def viewing(layers: Sequence[tuple[Any, Backing]]) -> Job:
    for layer, backing in layers:
        shown, look, _ = as_layers(backing.stack, {}, backing.decibels)[-1]
        yield NewView(layer, look["metadata"][BACKING], contrast_of(shown))
