"""A bioimage.io package. It is written without that project's libraries, whose validation goes online."""

import hashlib
import io
import zipfile
from importlib.metadata import version
from typing import Any

import numpy as np
from imagecodecs import png_encode

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.export.graph import INPUT, OUTPUT
from napari_esure.export.notes import CITATION, PAPER
from napari_esure.export.trial import TOLERANCE, ReferenceFrames
from napari_esure.export.weights import OPSET
from napari_esure.inference.block_size import HALO
from napari_esure.io.common import import_optional
from napari_esure.networks.model import GRID

FORMAT = "0.5.3"  # not the newest, since programs bundle older readers; later ones read it too
MIN_SIDE = 2 * HALO + 8 * GRID  # a tile must be wider than its two halos
# The specification refuses test tensors with no value beyond the first, and a tolerance over a hundredth of their peak.
MIN_PEAK, MAX_TOLERANCE = 1e-4, 0.009
SUMMARY = "Denoises raw grey planes with a fixed noise model. It finds no outliers; README.md lists what is left out."


def as_package(name: str, notes: str, onnx: bytes, torchscript: bytes, trial: ReferenceFrames) -> bytes:
    if np.abs(trial.restored).max() < MIN_PEAK:
        raise InputError(f"bioimage.io cannot test images whose values are under {MIN_PEAK:g}. Export to .onnx.")
    files = {"README.md": notes.encode(), "cover.png": _cover(trial), "weights.onnx": onnx, "weights.pt": torchscript}
    files |= {f"{INPUT}.npy": _npy(trial.noisy), f"{OUTPUT}.npy": _npy(trial.restored)}
    sources = {file: {"source": file, "sha256": hashlib.sha256(content).hexdigest()} for file, content in files.items()}
    files["rdf.yaml"] = import_optional("yaml").safe_dump(_description(name, sources, trial), sort_keys=False).encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as package:
        for file, content in files.items():
            entry = zipfile.ZipInfo(file)
            entry.external_attr = 0o100644 << 16  # or only its owner could read it once unzipped
            package.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _description(name: str, sources: dict[str, dict[str, str]], trial: ReferenceFrames) -> dict[str, Any]:
    def tensor(role: str, text: str, sides: dict[str, dict[str, Any]]) -> dict[str, Any]:
        axes: list[dict[str, Any]] = [{"type": "batch"}, {"type": "channel", "id": "channel", "channel_names": [role]}]
        axes += [{"type": "space", "id": axis, **side} for axis, side in sides.items()]
        data = {"data": {"type": "float32"}, "test_tensor": sources[f"{role}.npy"]}
        return {"id": role, "description": text, "axes": axes, **data}

    free = {axis: {"size": {"min": MIN_SIDE, "step": GRID}} for axis in "yx"}
    same = {axis: {"size": {"tensor_id": INPUT, "axis_id": axis}, "halo": HALO} for axis in "yx"}
    tolerance = float(np.clip(MAX_TOLERANCE * trial.restored.max(), 0, TOLERANCE * trial.sigma))
    return {
        "type": "model",
        "format_version": FORMAT,
        "name": name,
        "description": SUMMARY,
        "authors": [{"name": "the napari-esure developers"}],  # of this description, as the licence names them
        "cite": [{"text": CITATION, "url": PAPER}],
        "license": "BSD-3-Clause",
        "documentation": "README.md",
        "covers": ["cover.png"],
        "tags": ["denoising", "2d"],
        "inputs": [tensor(INPUT, "Raw values, not normalised.", free)],
        "outputs": [tensor(OUTPUT, "In the input's units.", same)],
        "weights": {
            "torchscript": sources["weights.pt"] | {"pytorch_version": version("torch").partition("+")[0]},
            "onnx": sources["weights.onnx"] | {"opset_version": OPSET, "parent": "torchscript"},
        },
        "config": {"bioimageio": {"reproducibility_tolerance": [{"absolute_tolerance": tolerance}]}},
    }


def _npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _cover(trial: ReferenceFrames) -> bytes:
    both, limits = np.hstack([trial.noisy[0, 0], trial.restored[0, 0]]), (trial.restored.min(), trial.restored.max())
    return bytes(png_encode(np.interp(both, limits, (0, 255)).astype(np.uint8)))
