"""Export a trained denoiser as an ONNX file or a bioimage.io package, for programs that lack napari-esure.

The model is fixed to the noise that it was trained on, traced (its operations are recorded as it runs), and run on
generated frames. The file is written only if the exported model gives the same result for those frames as the original.
"""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task, run_task
from napari_esure.export import weights
from napari_esure.export.choice import choose_fixed_noise
from napari_esure.export.graph import Graph
from napari_esure.export.notes import MERGED_EXPOSURES_WARNING, make_name, make_notes
from napari_esure.export.package import MIN_TILE_SIDE, build_package
from napari_esure.export.reference import ReferenceFrames
from napari_esure.io.guard import Guard
from napari_esure.networks.devices import default_torch_state

REQUIRED_MODULES = ("onnx", "onnxruntime", "yaml")  # which the extra "napari-esure[export]" installs
# The frames, rows and columns on which an export is checked. Each differs from its size in `weights.TRACED_SHAPE`, and
# the rows and columns need other amounts of padding. So the check fails if tracing has frozen a size.
CHECKED_SHAPE = (2, 59, 76)


@default_torch_state()
def export_model(
    denoiser_or_path: Denoiser | str | PathLike[str], path: str | PathLike[str], *, channel: int | None = None
) -> None:
    """Write a model of grey images for other programs. It needs ``pip install "napari-esure[export]"``.

    The exported model takes raw values (float32, batch × 1 × Y × X), and gives what ``apply(image, passes=1)`` does
    for a plane with the training's noise. That noise model is fixed; outliers, a detector's patterns and neighbouring
    planes are left out.

    Parameters
    ----------
    denoiser_or_path : Denoiser or path
        Trained on grey images with Gaussian, photon or Rician noise, and not blind (trained on a range of noise
        levels).
    path : path
        Ending in ``.onnx``, or in ``.zip`` for a bioimage.io package. An existing file is replaced, unless it is the
        model or training read it.
    channel : int, optional
        The channel whose noise is fixed, counted from 0. It must be given if the model was trained on several channels.

    Raises
    ------
    InputError
        If the model is of another kind, or the exported one does not give the same result.
    """
    run_task(export_with_progress(denoiser_or_path, Path(path), channel, overwrite=True))


def export_with_progress(
    model: Denoiser | str | PathLike[str], path: Path, channel: int | None, overwrite: bool
) -> Task[None]:
    """Do the work of `export_model` as a task: a generator, which yields notices for the user.

    An existing file is replaced only if `overwrite` is set.
    """
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".zip"):
        raise InputError(f"{path} must end in .onnx, or in .zip for a bioimage.io package.")
    denoiser = model if isinstance(model, Denoiser) else Denoiser.load(model, device="cpu")
    noise = choose_fixed_noise(denoiser.description, channel)
    missing = [module for module in REQUIRED_MODULES if find_spec(module) is None]
    if missing:
        raise InputError(f'Exporting needs {", ".join(missing)}. Install with: pip install "napari-esure[export]"')
    output = Guard(denoiser.inputs, overwrite).claim(path)  # this refuses to replace the model or a training image

    graph = Graph(denoiser.model, noise)
    name = make_name(denoiser, channel)
    notes = make_notes(denoiser, noise, name)
    reference = ReferenceFrames.generate(graph, noise, *CHECKED_SHAPE)
    onnx = weights.to_onnx(graph, notes)
    reference.check(weights.run_onnx(onnx, reference.noisy), "ONNX")
    if suffix == ".onnx":
        output.write_bytes(onnx)
    else:
        torchscript = weights.to_torchscript(graph)
        reference.check(weights.run_torchscript(torchscript, reference.noisy), "TorchScript")
        test_tile = ReferenceFrames.generate(graph, noise, count=1, height=MIN_TILE_SIDE, width=MIN_TILE_SIDE)
        output.write_bytes(build_package(name, notes, onnx, torchscript, test_tile))

    yield Notice(f"It is fixed to {noise}. It restores each plane alone, and finds no outliers or patterns.")
    if denoiser.description.settings.merge:
        yield Notice(f"The model is fixed to {noise}. {MERGED_EXPOSURES_WARNING}", warning=True)
