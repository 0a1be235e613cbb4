"""Write the name of an exported model, and the notes that tell its users what it expects and what it leaves out.

The notes are the template `notes.md`, filled in. They become the README of a bioimage.io package and the description
within an ONNX file. Exports are meant to be shared, so they name no file of the user's.
"""

from importlib.metadata import version
from pathlib import Path

from napari_esure.denoiser import Denoiser
from napari_esure.export.reference import TOLERANCE
from napari_esure.inference.block_size import HALO
from napari_esure.networks.model import GRID
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import METHOD_NAMES, NETWORK_NAMES

# The paper on eSURE (the extended form of Stein's unbiased risk estimate), the loss that trains without clean images.
# An export asks its users to cite it.
CITATION = (
    "Zhussip, Soltanayev and Chun, Extending Stein's unbiased risk estimator to train deep denoisers with correlated "
    "pairs of noisy images, NeurIPS 2019"
)
PAPER_URL = "https://arxiv.org/abs/1902.02452"
# This sentence follows the description of the noise, if the model was trained on the mean of several exposures.
MERGED_EXPOSURES_WARNING = "That is the noise of merged exposures, so give it such a mean and not one exposure."
FINGERPRINT_LENGTH = 8  # characters of the model's hash in its name: short to read, but enough to tell models apart


def make_name(denoiser: Denoiser, channel: int | None) -> str:
    """Return a name that differs from model to model, since other programs list their models by name."""
    name = f"napari-esure denoiser {denoiser.fingerprint[:FINGERPRINT_LENGTH]}"
    if len(denoiser.description.calibrations) > 1:  # it has one calibration for each channel that it was trained on
        name += f" channel {channel}"
    return name


def make_notes(denoiser: Denoiser, noise: NoiseModel, name: str) -> str:
    """Return the notes, as Markdown, for a model that is exported with this fixed noise."""
    template = Path(__file__).with_suffix(".md").read_text("utf-8")
    description = denoiser.description
    return template.format(
        name=name,
        version=version("napari-esure"),
        network=NETWORK_NAMES[denoiser.model.network],
        method=METHOD_NAMES[description.method],
        noise=noise,
        merged=f" {MERGED_EXPOSURES_WARNING}" if description.settings.merge else "",
        grid=GRID,  # pixels; the sides and origins of tiles should be multiples of it
        halo=HALO,  # pixels; the margin to discard around each tile
        tolerance=TOLERANCE,  # how far an export's result may be off, in standard deviations of the noise
        citation=CITATION,
    )
