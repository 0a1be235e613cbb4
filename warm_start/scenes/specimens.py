"""Fluorescence micrographs: stained cells and tissue, with wide empty areas between them."""

import numpy as np
from numpy.random import Generator
from scipy import fft

from warm_start.scenes import stains
from warm_start.scenes.fields import PLANE_SHAPE, PLANE_SIDE, log_uniform, plane_field, soft_step

STAIN_PROBABILITIES = {
    stains.stain_nuclei: 0.22,
    stains.stain_fibres: 0.2,
    stains.stain_mitochondria: 0.12,
    stains.stain_cytoplasm: 0.1,
    stains.stain_epithelium: 0.1,
    stains.stain_tissue: 0.16,
    stains.stain_puncta: 0.1,
}
AIRY_CUTOFF = 0.42  # cycles per pixel, of an Airy disc whose core has a σ of one pixel


def make_specimen(rng: Generator) -> np.ndarray:
    """Make a plane (y, x) with one to three stained structures, partly out of focus, over a faint background."""
    makers = list(STAIN_PROBABILITIES)
    chosen = rng.choice(len(makers), rng.choice([1, 1, 2, 2, 3]), p=list(STAIN_PROBABILITIES.values()))
    blur = log_uniform(rng, 0.6, 2.8)
    scene = np.zeros(PLANE_SHAPE, np.float32)
    for index in chosen:
        layer = _image_structure(rng, makers[index](rng), blur)
        scene += layer / (np.quantile(layer, 0.998) + 1e-4) * log_uniform(rng, 0.2, 1)
    scene /= np.quantile(scene, 0.997) + 1e-6
    background = rng.choice([0, log_uniform(rng, 0.01, 0.2)])
    return scene + background * np.exp(0.3 * plane_field(rng, size=400, slope=4))


def _image_structure(rng: Generator, structure: np.ndarray, blur: float) -> np.ndarray:
    """Blur a structure more in some regions than in others, and add haze."""
    sharp = _diffract(structure, blur)
    defocused = _diffract(structure, blur * log_uniform(rng, 1.3, 4))
    in_focus = soft_step(plane_field(rng, size=200, slope=4) + rng.uniform(0, 3))
    image = in_focus * sharp + (1 - in_focus) * defocused
    haze_strength = log_uniform(rng, 0.03, 1.5)
    return image + haze_strength * _diffract(sharp, log_uniform(rng, 4, 20))


def _diffract(image: np.ndarray, sigma: float) -> np.ndarray:
    r"""Blur with an Airy disc whose core has the width `sigma`.

    Its transfer function is :math:`(2\theta - \sin 2\theta) / \pi`, where :math:`\cos\theta = f / f_{cutoff}`.
    """
    dct_frequencies = np.arange(PLANE_SIDE) / (2 * PLANE_SIDE)
    frequency = np.hypot(dct_frequencies, dct_frequencies[:, None])
    theta = np.arccos((frequency * sigma / AIRY_CUTOFF).clip(0, 1))
    transfer = (2 * theta - np.sin(2 * theta)) / np.pi
    return fft.idctn(fft.dctn(image) * transfer).clip(0).astype(np.float32)
