"""The background work that several widgets share. Nothing here touches Qt or the viewer."""

from __future__ import annotations

import functools
import re
import tempfile
import uuid
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from napari_esure.data.stack import Array, Stack, Writable
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
from napari_esure.io import formats, writing
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import reading_notices
from napari_esure.io.reading import open_stack
from napari_esure.plugin.layers import BACKING, MOST_IN_MEMORY, Backing, LayerData, Snapshot, as_layers

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser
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


def computed(like: Stack, dtype: np.dtype[Any], write: Callable[[Writable], Work[None]], lazy: bool) -> Work[Stack]:
    """In memory, or on disk if the input was not in memory either."""
    data: Array
    if lazy or np.prod(like.shape, dtype=float) > 4 * MOST_IN_MEMORY:
        path = Path(_scratch().name) / f"{uuid.uuid4().hex}.npy"
        with writing.created(Guard().claim(path), like, dtype) as target:
            yield from write(target)
        data = np.load(path, mmap_mode="r")
    else:
        yield from write(data := np.empty(like.shape, dtype))
    return like.derived(data)


def contrast_of(data: Any) -> tuple[float, float]:
    """From the middle of the middle plane."""
    middle = np.asarray(
        data[
            tuple(
                slice(max(n // 2 - 256, 0), n // 2 + 256) if p >= len(data.shape) - 2 else n // 2
                for p, n in enumerate(data.shape)
            )
        ]
    )
    finite = middle[np.isfinite(middle)]
    low, high = np.quantile(finite, [0.002, 0.998]).tolist() if finite.size else (0, 1)
    return (low, high) if high > low else (low, low + 1)


def shown_like(source: Snapshot, result: Stack, suffix: str, linked: bool = True, record: str = "") -> NewLayers:
    """A result with its source's geometry; and its contrast too, if `linked`."""
    merged_away = len(source.data.shape) - len(result.shape)
    axes = source.stack().axes
    dropped = next((p for p, axis in enumerate(axes) if result.axes[p : p + 1] != axis), 0) if merged_away else None
    backing, named = source.backing, replace(result, name=f"{source.name} {suffix}")
    layers = as_layers(named, source.look(dropped), bool(backing and backing.decibels), record)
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
    return NewLayers(layers, source, linked)


def restoring(denoiser: Denoiser, restoration: Restoration, source: Snapshot) -> Generator[Any, None, Stack]:
    result = yield from computed(restoration.result(), restoration.dtype, restoration.write, source.is_lazy)
    suffix = restoration.surveys[0].channel.encoding.verb
    yield shown_like(source, result, suffix, record=denoiser.record(restoration))
    return result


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
    for result, stack, output in zip(results, stacks, outputs, strict=True):
        yield from writing.saving(output, stack, result.backing.record if result.backing else "")
    yield Notice(f"Saved {', '.join(str(output.path) for output in outputs)}.")
    if len(results) < expected:
        yield Notice(f"Only {len(results)} of the {expected} layers had been restored.", True)


def viewing(layers: Sequence[tuple[Any, Backing]]) -> Job:
    for layer, backing in layers:
        shown, look, _ = as_layers(backing.stack, {}, backing.decibels, backing.record)[-1]
        yield NewView(layer, look["metadata"][BACKING], contrast_of(shown))


def loaded(path: Path, device: str = "auto") -> Denoiser:
    """With its file as an input of all that it makes."""
    from napari_esure.denoiser import Denoiser

    return replace(Denoiser.load(path, device=device), inputs=(path,))
