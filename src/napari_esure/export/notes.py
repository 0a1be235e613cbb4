"""What an exported model says of itself. It names no file of the user's."""

from importlib.metadata import version
from pathlib import Path

from napari_esure.denoiser import Denoiser
from napari_esure.export.trial import TOLERANCE
from napari_esure.inference.block_size import HALO
from napari_esure.networks.model import GRID
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import METHODS, NETWORKS

CITATION = (
    "Zhussip, Soltanayev and Chun, Extending Stein's unbiased risk estimator to train deep denoisers with correlated "
    "pairs of noisy images, NeurIPS 2019"
)
PAPER = "https://arxiv.org/abs/1902.02452"
MERGED = "That is the noise of merged exposures, so give it such a mean and not one exposure."


def name_of(denoiser: Denoiser, channel: int | None) -> str:
    """Programs list their models by name, so it differs from model to model."""
    which = f" channel {channel}" * (len(denoiser.description.calibrations) > 1)
    return f"napari-esure denoiser {denoiser.fingerprint[:8]}{which}"


def notes_on(denoiser: Denoiser, noise: NoiseModel, name: str) -> str:
    """As Markdown."""
    template, about = Path(__file__).with_suffix(".md").read_text("utf-8"), denoiser.description
    return template.format(
        name=name,
        version=version("napari-esure"),
        network=NETWORKS[denoiser.model.network],
        method=METHODS[about.method],
        noise=noise,
        merged=f" {MERGED}" * about.settings.merge,
        grid=GRID,
        halo=HALO,
        tolerance=TOLERANCE,
        citation=CITATION,
    )
