from .analysis.estimate import NoiseEstimate, estimate_noise
from .api import denoise, reconstruct, train
from .data.stack import Stack
from .denoiser import Denoiser
from .errors import DenoisingWarning, InputError
from .io.reading import open_stack
from .io.writing import write_stack
from .noise.model import NoiseModel
from .settings import NoiseSettings, ReconstructionSettings, Settings

__all__ = [
    "Denoiser",
    "DenoisingWarning",
    "InputError",
    "NoiseEstimate",
    "NoiseModel",
    "NoiseSettings",
    "ReconstructionSettings",
    "Settings",
    "Stack",
    "denoise",
    "estimate_noise",
    "open_stack",
    "reconstruct",
    "train",
    "write_stack",
]
