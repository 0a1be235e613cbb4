"""The dialogs in which the plugin's widgets ask for a file or a folder.

`file_types` is in Qt's notation, as in "TIFF (*.tif);;NumPy (*.npy)".
"""

import re
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QWidget

from napari_esure.io import registry

MODEL_FILE_TYPES = "Models (*.safetensors)"  # for opening and saving a trained model


def ask_to_open(parent: QWidget, title: str, file_types: str = "") -> Path | None:
    """Ask for a file that exists. Return None if the user cancels."""
    name, _ = QFileDialog.getOpenFileName(parent, title, "", file_types)
    return Path(name) if name else None


def ask_to_save(parent: QWidget, title: str, suggestion: str, file_types: str) -> Path | None:
    """Ask for a file to write, which the user has agreed to replace if it exists. Return None if the user cancels.

    Qt's own dialog leaves the name as it was typed, whatever type is chosen, so the type's suffix is added here. A
    typed suffix of another image format is kept only if the type was left at the first, which is the default.
    """
    name, chosen_type = QFileDialog.getSaveFileName(parent, title, suggestion, file_types)
    if not name:
        return None
    path = Path(name)
    suffixes = tuple(re.findall(r"\*([.\w]+)", chosen_type or file_types))
    has_image_suffix = registry.find_writer(path) is not None
    is_default_type = file_types.startswith(chosen_type)
    if name.lower().endswith(suffixes) or (has_image_suffix and is_default_type):
        return path
    stem = registry.strip_suffix(path) if has_image_suffix else path.name
    path = path.with_name(stem + suffixes[0])
    if path.exists():  # the dialog did not see this name, so it has not asked about replacing the file
        return ask_to_save(parent, title, str(path), file_types)
    return path


def ask_for_folder(parent: QWidget, title: str) -> Path | None:
    """Ask for a folder that exists. Return None if the user cancels."""
    name = QFileDialog.getExistingDirectory(parent, title)
    return Path(name) if name else None


def ask_for_batch(parent: QWidget) -> tuple[Path, Path] | None:
    """Ask for a folder of images, and then for one for their results. Return None if the user cancels either."""
    source = ask_for_folder(parent, "Images to restore")
    if source is None:
        return None
    output = ask_for_folder(parent, "Folder for the results")
    return None if output is None else (source, output)
