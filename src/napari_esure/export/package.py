"""Build a bioimage.io package: a ZIP file from which deepImageJ, QuPath and ilastik can run an exported model.

It holds the weights in two formats, a test image with its result, a README, a cover picture, and `rdf.yaml`, which
describes them all. It is written without bioimage.io's own libraries, whose validation goes online.

Those programs cut a large image into tiles. The package tells them to discard `HALO` pixels at each side of a tile, and
to make its size a multiple of `GRID`, the side of the network's coarsest cells.
"""

import hashlib
import io
import zipfile
from importlib.metadata import version
from typing import Any

import numpy as np
from imagecodecs import png_encode

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.export.graph import INPUT_NAME, OUTPUT_NAME
from napari_esure.export.notes import CITATION, PAPER_URL
from napari_esure.export.reference import TOLERANCE, ReferenceFrames
from napari_esure.export.weights import OPSET
from napari_esure.inference.block_size import HALO
from napari_esure.io.common import import_optional
from napari_esure.networks.model import GRID

# The version of bioimage.io's format. It is not the newest, since programs bundle older readers, and newer readers
# accept it too.
SPECIFICATION_VERSION = "0.5.3"
# In pixels. A tile must have some pixels left once the halo is discarded at both sides. How many is a judgement: more
# would waste less work on halos, but need more memory.
MIN_TILE_SIDE = 2 * HALO + 8 * GRID
# The line that programs show beside the model's name.
SUMMARY = "Denoises raw grey planes with a fixed noise model. It finds no outliers; README.md lists what is left out."
# A regular file that all may read, as ZIP stores Unix modes. By default, only its owner could read an unzipped file.
ZIP_FILE_MODE = 0o100644 << 16

# The specification sets these limits on the package's test.
MIN_TEST_PEAK = 1e-4  # in the image's units; a test image whose values are all smaller is refused
# The test's tolerance, as a fraction of the test result's maximum. It stays just under 0.01, over which it is refused.
MAX_RELATIVE_TOLERANCE = 0.009


def build_package(name: str, notes: str, onnx: bytes, torchscript: bytes, frames: ReferenceFrames) -> bytes:
    """Return the bytes of a package.

    Parameters
    ----------
    name, notes
        The model's name, and its README as Markdown.
    onnx, torchscript
        The model in each format.
    frames
        A test image of at least `MIN_TILE_SIDE` pixels a side, and its correct result.
    """
    if np.abs(frames.restored).max() < MIN_TEST_PEAK:
        raise InputError(f"bioimage.io cannot test images whose values are under {MIN_TEST_PEAK:g}. Export to .onnx.")
    files = {
        "README.md": notes.encode(),
        "cover.png": _draw_cover(frames),
        "weights.onnx": onnx,
        "weights.pt": torchscript,
        f"{INPUT_NAME}.npy": _to_npy(frames.noisy),
        f"{OUTPUT_NAME}.npy": _to_npy(frames.restored),
    }
    description = _describe_model(name, files, frames)
    files["rdf.yaml"] = import_optional("yaml").safe_dump(description, sort_keys=False).encode()

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as package:
        for file_name, content in files.items():
            entry = zipfile.ZipInfo(file_name)
            entry.external_attr = ZIP_FILE_MODE
            package.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _describe_model(name: str, files: dict[str, bytes], frames: ReferenceFrames) -> dict[str, Any]:
    """Return the contents of rdf.yaml."""
    input_sizes = {axis: {"size": {"min": MIN_TILE_SIDE, "step": GRID}} for axis in "yx"}
    output_sizes = {axis: {"size": {"tensor_id": INPUT_NAME, "axis_id": axis}, "halo": HALO} for axis in "yx"}
    torch_version, _, _ = version("torch").partition("+")  # without the build, as in 2.13.0+cpu
    # The test allows the same error as our own check, `TOLERANCE` times the noise's standard deviation, unless the
    # specification demands less.
    tolerance = float(np.clip(MAX_RELATIVE_TOLERANCE * frames.restored.max(), 0, TOLERANCE * frames.sigma))
    return {
        "type": "model",
        "format_version": SPECIFICATION_VERSION,
        "name": name,
        "description": SUMMARY,
        # These are the authors of this description, named as in napari-esure's licence.
        "authors": [{"name": "the napari-esure developers"}],
        "cite": [{"text": CITATION, "url": PAPER_URL}],
        "license": "BSD-3-Clause",
        "documentation": "README.md",
        "covers": ["cover.png"],
        "tags": ["denoising", "2d"],
        "inputs": [_describe_tensor(INPUT_NAME, "Raw values, not normalised.", input_sizes, files)],
        "outputs": [_describe_tensor(OUTPUT_NAME, "In the input's units.", output_sizes, files)],
        "weights": {
            "torchscript": _describe_file("weights.pt", files) | {"pytorch_version": torch_version},
            "onnx": _describe_file("weights.onnx", files) | {"opset_version": OPSET, "parent": "torchscript"},
        },
        "config": {"bioimageio": {"reproducibility_tolerance": [{"absolute_tolerance": tolerance}]}},
    }


def _describe_tensor(name: str, text: str, sizes: dict[str, dict[str, Any]], files: dict[str, bytes]) -> dict[str, Any]:
    """Describe the model's input or output, given the rules for its size along y and x."""
    axes: list[dict[str, Any]] = [{"type": "batch"}, {"type": "channel", "id": "channel", "channel_names": [name]}]
    axes += [{"type": "space", "id": axis, **size} for axis, size in sizes.items()]
    return {
        "id": name,
        "description": text,
        "axes": axes,
        "data": {"type": "float32"},
        "test_tensor": _describe_file(f"{name}.npy", files),
    }


def _describe_file(file_name: str, files: dict[str, bytes]) -> dict[str, Any]:
    return {"source": file_name, "sha256": hashlib.sha256(files[file_name]).hexdigest()}


def _to_npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _draw_cover(frames: ReferenceFrames) -> bytes:
    """Return a PNG of the noisy test image beside its result, both with the contrast that suits the result."""
    side_by_side = np.hstack([frames.noisy[0, 0], frames.restored[0, 0]])
    grey_levels = np.interp(side_by_side, (frames.restored.min(), frames.restored.max()), (0, 255))
    return bytes(png_encode(grey_levels.astype(np.uint8)))
