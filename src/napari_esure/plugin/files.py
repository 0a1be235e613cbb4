"""The functions that napari calls to open a file, to save layers and to open a sample image.

`napari.yaml` declares them. They run in the GUI thread, and leave the file formats to `napari_esure.io`.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari import current_viewer
from napari.utils.notifications import show_warning

from napari_esure.data import sample_images
from napari_esure.events import Event, Notice, run_task
from napari_esure.io.inputs import announce_reading
from napari_esure.io.reading import open_stack
from napari_esure.io.registry import detect_format, strip_suffix
from napari_esure.io.writing import write_stack
from napari_esure.plugin.channels import as_channel_layers, join_snapshots
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import LayerData, as_layers, get_full_resolution
from napari_esure.plugin.snapshot import Snapshot


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Return the function that reads a path, or None for a list of paths, which napari wants stacked."""
    return read_layers if isinstance(path, str) else None


def read_layers(path: str) -> list[LayerData]:
    """Open a file or a folder as layers, and show any warnings about it as notifications."""
    stack = open_stack(path)
    run_task(announce_reading(stack), _show_if_warning)
    return as_channel_layers(replace(stack, name=strip_suffix(Path(path))))


def _show_if_warning(event: Event) -> None:
    if isinstance(event, Notice) and event.warning:
        show_warning(reword_for_napari(event.text))


def write_layer(path: str, data: Any, state: dict[str, Any]) -> list[str]:
    """Write one image layer, whose properties are `state`, and return the path in a list, as napari expects."""
    return write_layers(path, [(data, state, "image")])


def write_layers(path: str, layers: list[LayerData]) -> list[str]:
    """Write image layers as the channels of one image, and return the path in a list."""
    parts = [
        Snapshot(get_full_resolution(data, state["multiscale"]), state, _find_dicom_source(state["name"]))
        for data, state, _ in layers
    ]
    write_stack(path, join_snapshots(parts).to_stack())
    return [path]


def _find_dicom_source(layer_name: str) -> Path | None:
    """Return the DICOM that a layer was read from, or None.

    Such a layer may be named after a patient, and that name must stay out of the saved header. napari does not tell a
    writer where a layer came from, so the layer is looked up in the viewer.
    """
    viewer = current_viewer()
    if viewer is None or layer_name not in viewer.layers:
        return None
    path = Snapshot.from_layer(viewer.layers[layer_name]).path
    return path if path is not None and detect_format(path) == "dicom" else None


# The entries of File > Open Sample. The images are generated, and napari.yaml names these functions.


def cells() -> list[LayerData]:
    """Return a noisy image of cells."""
    return as_layers(sample_images.make_cells().noisy)


def two_stains() -> list[LayerData]:
    """Return a noisy image with two channels."""
    return as_channel_layers(sample_images.make_two_stains().noisy)


def spectral() -> list[LayerData]:
    """Return a noisy spectral image with 32 channels."""
    return as_channel_layers(sample_images.make_spectral().noisy)


def calcium() -> list[LayerData]:
    """Return a noisy calcium-imaging movie."""
    return as_layers(sample_images.make_calcium_movie().noisy)


def cell_stack() -> list[LayerData]:
    """Return a noisy z-stack of cells."""
    return as_layers(sample_images.make_cell_stack().noisy)


def complex_rf() -> list[LayerData]:
    """Return a noisy complex radio-frequency image."""
    return as_layers(sample_images.make_complex_rf().noisy)


def speckled() -> list[LayerData]:
    """Return a radar image with speckle."""
    return as_layers(sample_images.make_speckled_radar().noisy)
