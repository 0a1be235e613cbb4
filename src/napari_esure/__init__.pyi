from .analysis.estimate import NoiseEstimate, estimate_noise
from .api import denoise, reconstruct, train
from .data.stack import Stack
from .denoiser import Denoiser
from .errors import DenoisingWarning, InputError
from .examination import Examination, examine
from .export.exporting import export_model
from .io.reading import open_stack
from .io.writing import write_stack
from .measurement.measuring import measure
from .noise.model import NoiseModel
from .settings import NoiseSettings, ReconstructionSettings, Settings

__version__: str
__all__ = [
    "Denoiser",
    "DenoisingWarning",
    "Examination",
    "InputError",
    "NoiseEstimate",
    "NoiseModel",
    "NoiseSettings",
    "ReconstructionSettings",
    "Settings",
    "Stack",
    "denoise",
    "estimate_noise",
    "examine",
    "export_model",
    "measure",
    "open_stack",
    "reconstruct",
    "train",
    "write_stack",
]
