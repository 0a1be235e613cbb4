"""From a model to a checked file for another program."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task, run_task
from napari_esure.export import weights
from napari_esure.export.choice import fixed_noise
from napari_esure.export.graph import Graph
from napari_esure.export.notes import MERGED, name_of, notes_on
from napari_esure.export.package import MIN_SIDE, as_package
from napari_esure.export.trial import ReferenceFrames
from napari_esure.io.guard import Guard
from napari_esure.networks.devices import default_torch_state

EXTRA = "onnx", "onnxruntime", "yaml"
# Frames, rows and columns. Each differs from what is traced, and both sides are padded, by other amounts than there.
CHECKED_SHAPE = 2, 59, 76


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
        Trained on grey images with Gaussian, photon or Rician noise, and not blind.
    path : path
        Ending in ``.onnx``, or in ``.zip`` for a bioimage.io package. An existing file is replaced, unless it is the
        model or training read it.
    channel : int, optional
        Whose noise is fixed, counted from 0. It must be given if the model was trained on several channels.

    Raises
    ------
    InputError
        If the model is of another kind, or the exported one does not give the same result.
    """
    run_task(export_with_progress(denoiser_or_path, Path(path), channel, overwrite=True))


def export_with_progress(
    model: Denoiser | str | PathLike[str], path: Path, channel: int | None, overwrite: bool
) -> Task[None]:
    if (suffix := path.suffix.lower()) not in (".onnx", ".zip"):
        raise InputError(f"{path} must end in .onnx, or in .zip for a bioimage.io package.")
    denoiser = model if isinstance(model, Denoiser) else Denoiser.load(model, device="cpu")
    noise = fixed_noise(denoiser.description, channel)
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise InputError(f'Exporting needs {", ".join(missing)}. Install with: pip install "napari-esure[export]"')
    output = Guard(denoiser.inputs, overwrite).claim(path)

    graph, name = Graph(denoiser.model, noise), name_of(denoiser, channel)
    notes, trial = notes_on(denoiser, noise, name), ReferenceFrames.generate(graph, noise, *CHECKED_SHAPE)
    content = weights.as_onnx(graph, notes)
    trial.check(weights.run_onnx(content, trial.noisy), "ONNX")
    if suffix == ".zip":
        script = weights.as_torchscript(graph)
        trial.check(weights.run_torchscript(script, trial.noisy), "TorchScript")
        content = as_package(
            name, notes, content, script, ReferenceFrames.generate(graph, noise, 1, MIN_SIDE, MIN_SIDE)
        )
    output.write_bytes(content)

    yield Notice(f"It is fixed to {noise}. It restores each plane alone, and finds no outliers or patterns.")
    if denoiser.description.settings.merge:
        yield Notice(f"The model is fixed to {noise}. {MERGED}", True)
