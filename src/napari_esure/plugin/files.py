"""The reader, the writer and the samples that napari.yaml declares."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari import current_viewer
from napari.utils.notifications import show_warning

from napari_esure.data import sample_images
from napari_esure.events import Event, Notice, run_task
from napari_esure.io.inputs import reading_notices
from napari_esure.io.reading import open_stack
from napari_esure.io.registry import format_of, stem
from napari_esure.io.writing import write_stack
from napari_esure.plugin.channels import Composite, opened
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import LayerData, Snapshot, as_layers, full_resolution


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    return read_layers if isinstance(path, str) else None


def read_layers(path: str) -> list[LayerData]:
    stack = open_stack(path)
    run_task(reading_notices(stack), _show_if_warning)
    return opened(replace(stack, name=stem(Path(path))))


def _show_if_warning(event: Event) -> None:
    if isinstance(event, Notice) and event.warning:
        show_warning(reword_for_napari(event.text))


def write_layer(path: str, data: Any, state: dict[str, Any]) -> list[str]:
    return write_layers(path, [(data, state, "image")])


def write_layers(path: str, layers: list[LayerData]) -> list[str]:
    """Several are the channels of one image."""
    parts = [
        Snapshot(full_resolution(data, state["multiscale"]), state, _find_dicom_source(state["name"]))
        for data, state, _ in layers
    ]
    write_stack(path, Composite.of_all(parts).stack())
    return [path]


def _find_dicom_source(layer_name: str) -> Path | None:
    """Return the DICOM that a layer was read from, whose name must stay out of headers. napari tells no writer."""
    viewer = current_viewer()
    if viewer is None or layer_name not in viewer.layers:
        return None
    path = Snapshot.from_layer(viewer.layers[layer_name]).path
    return path if path is not None and format_of(path) == "dicom" else None


def cells() -> list[LayerData]:
    return as_layers(sample_images.cells().noisy)


def two_stains() -> list[LayerData]:
    return opened(sample_images.two_stains().noisy)


def calcium() -> list[LayerData]:
    return as_layers(sample_images.calcium().noisy)


def cell_stack() -> list[LayerData]:
    return as_layers(sample_images.cell_stack().noisy)


def complex_rf() -> list[LayerData]:
    return as_layers(sample_images.complex_rf().noisy)


def speckled() -> list[LayerData]:
    return as_layers(sample_images.speckled().noisy)
