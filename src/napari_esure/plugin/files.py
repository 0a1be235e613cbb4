"""The reader, the writer and the samples that napari.yaml declares."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari.utils.notifications import show_warning

from napari_esure.data import samples
from napari_esure.events import Notice, finish
from napari_esure.io.formats import stem
from napari_esure.io.inputs import reading_notices
from napari_esure.io.reading import open_stack
from napari_esure.io.writing import write_stack
from napari_esure.plugin.layers import LayerData, Snapshot, as_layers, full_resolution


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    return read_layers if isinstance(path, str) else None


def read_layers(path: str) -> list[LayerData]:
    stack = open_stack(path)
    finish(
        reading_notices(stack), lambda event: isinstance(event, Notice) and event.warning and show_warning(event.text)
    )
    return as_layers(replace(stack, name=stem(Path(path))))


def write_layer(path: str, data: Any, state: dict[str, Any]) -> list[str]:
    write_stack(path, Snapshot(full_resolution(data, state["multiscale"]), state).stack())
    return [path]


def cells() -> list[LayerData]:
    return as_layers(samples.cells().noisy)


def calcium() -> list[LayerData]:
    return as_layers(samples.calcium().noisy)


def cell_stack() -> list[LayerData]:
    return as_layers(samples.cell_stack().noisy)


def complex_rf() -> list[LayerData]:
    return as_layers(samples.complex_rf().noisy)


def speckled() -> list[LayerData]:
    return as_layers(samples.speckled().noisy)
