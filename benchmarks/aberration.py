"""Deconvolve widefield stacks whose PSF is aberrated, beside Richardson-Lucy with the nominal PSF.

The true PSFs are the vectorial Gibson-Lanni ones of psf-generator. Richardson-Lucy gets the true offset, mirrored sides
and its best iteration. It is accelerated by momentum, so that it reaches that iteration in time.

    pip install psf-generator
    python benchmarks/aberration.py [SEED]
"""

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
from deconvolution import CAMERA_GAIN, CAMERA_OFFSET, READ_NOISE, iterate_richardson_lucy, make_psf, measure_psnr
from psf_generator.propagators import VectorialSphericalPropagator
from scipy import ndimage, signal

import napari_esure as ne

SHAPE = (28, 96, 96)
MARGIN = 32  # pixels of specimen beyond each side of the field
PSF_SIDE = 129  # pixels
PEER_ITERATIONS = 80
WAVELENGTH = 520  # nm


class Case(NamedTuple):
    na: float
    immersion: float
    sample_index: float
    depth: float  # µm
    pixel_size: float  # µm
    z_step: float  # µm
    photons: float  # the mean of a voxel
    nucleus_count: int


CASES = {
    "oil into cells, 6 µm": Case(1.35, 1.515, 1.38, 6, 0.1, 0.25, 100, 2),
    "oil into water, 10 µm": Case(1.3, 1.515, 1.335, 10, 0.11, 0.25, 200, 0),
    "oil into glycerol, 20 µm": Case(1.4, 1.515, 1.46, 20, 0.09, 0.2, 150, 3),
    "water into tissue, 30 µm": Case(1.2, 1.333, 1.41, 30, 0.11, 0.3, 60, 1),
    "air into water, 30 µm": Case(0.8, 1.0, 1.335, 30, 0.2, 0.6, 100, 1),
}


def propagate(case, depths, side):
    """Return psf-generator's intensity at some depths in µm. The mean of two polarisations makes it round."""
    # It takes the angles in the immersion and the wavenumber in the specimen, so its lengths are scaled by their ratio.
    nm_per_um = 1000 * case.immersion / case.sample_index
    propagator = VectorialSphericalPropagator(
        n_pix_pupil=513,
        n_pix_psf=side,
        wavelength=WAVELENGTH,
        na=case.na,
        pix_size=case.pixel_size * nm_per_um * (side - 1) / side,
        n_defocus=len(depths),
        apod_factor=True,
        gibson_lanni=True,
        z_p=1000 * case.depth,
        n_s=case.sample_index,
        n_i=case.immersion,
        n_i0=case.immersion,
        n_g=1.515,
        n_g0=1.515,
    )
    cosines = propagator.thetas.cos()
    phases = propagator.k * case.sample_index * cosines.new_tensor(depths * nm_per_um)[:, None] * cosines
    propagator.defocus_filters = (1j * phases).exp()
    intensity = propagator.compute_focus_field().abs().square().sum(1).numpy()
    return intensity + intensity.swapaxes(1, 2)


def make_true_psf(case):
    """Return the PSF, centred on its brightest point."""
    depths = np.linspace(-case.depth / 3, case.depth / 3, 401)
    focus = depths[propagate(case, depths, 3)[:, 1, 1].argmax()]
    psf = propagate(case, focus + case.z_step * np.arange(1 - SHAPE[0], SHAPE[0]), PSF_SIDE)
    return psf / psf.sum((1, 2)).max() / SHAPE[0]


def make_specimen(rng, nucleus_count):
    """Return filaments, vesicles and nuclei, with a mean of 1."""
    shape = np.add(SHAPE, (0, 2 * MARGIN, 2 * MARGIN))
    specimen = np.zeros(shape)
    for _ in range(40):
        headings = (rng.normal(size=3) + 0.08 * rng.normal(size=(150, 3)).cumsum(0)) * (0.15, 1, 1)
        steps = 0.5 * headings / np.linalg.norm(headings, axis=1, keepdims=True)
        points = rng.uniform(0, shape) + steps.cumsum(0)
        np.add.at(specimen, tuple(points[((points >= 0) & (points < shape)).all(1)].astype(int).T), 0.5)
    specimen[tuple(rng.integers(0, shape, (80, 3)).T)] += rng.uniform(1, 5, 80)
    for _ in range(nucleus_count):
        z, y, x = np.indices(shape) - (rng.uniform(0.3, 0.7, 3) * shape)[:, None, None, None]
        grain = ndimage.gaussian_filter(rng.normal(size=shape), (0.8, 2, 2))
        specimen += 0.04 * (np.hypot(3 * z, np.hypot(y, x)) < rng.uniform(16, 24)) * np.exp(0.6 * grain / grain.std())
    specimen = ndimage.gaussian_filter(specimen, (0.6, 1, 1))
    return specimen / specimen.mean() + 0.02


def main():
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(int(sys.argv[1]) if sys.argv[1:] else 0)
    field = np.s_[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    print("| | Input | Richardson-Lucy | napari-esure | With the index and the depth | Time |")
    for name, case in CASES.items():
        specimen = case.photons * make_specimen(rng, case.nucleus_count)
        photons = signal.fftconvolve(specimen, make_true_psf(case), "same")[field].clip(0)
        noisy = rng.normal(CAMERA_GAIN * rng.poisson(photons) + CAMERA_OFFSET, READ_NOISE).round().astype(np.uint16)
        stack = ne.Stack(noisy, "ZYX", {"Z": case.z_step, "Y": case.pixel_size, "X": case.pixel_size})
        optics = {"na": case.na, "immersion": case.immersion, "wavelength": WAVELENGTH}

        def score(result, truth=specimen[field]):
            return measure_psnr(result, truth, offset=0)

        light = (noisy.astype(np.float32) - CAMERA_OFFSET).clip(1)
        peer = max(
            map(score, iterate_richardson_lucy(light, make_psf(stack, optics), PEER_ITERATIONS, has_momentum=True))
        )
        start = time.perf_counter()
        fitted = ne.reconstruct(stack, progress=False, **optics)
        seconds = time.perf_counter() - start
        told = ne.reconstruct(stack, sample_index=case.sample_index, depth=case.depth, progress=False, **optics)
        scores = " | ".join(f"{each:.1f}" for each in (score(noisy), peer, score(fitted), score(told)))
        print(f"| {name} | {scores} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
