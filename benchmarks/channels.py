"""Many channels together, beside each alone, PCA, and DIPY's MP-PCA and Patch2Self; and time and memory by channels.

pip install dipy scikit-learn
python benchmarks/channels.py [quality|scaling]
"""

import argparse
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy import ndimage

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.sample_images import make_cells, make_spectral

SIDE = 160  # pixels; MP-PCA takes minutes on more
MPPCA_RADII = (3, 5)  # pixels; the best for each scene is reported
MAX_PCA_RANK = 12
CHANNEL_COUNTS = (32, 128, 512, 2048)
MAX_CHANNELS_ALONE = 128  # with more, denoising each alone takes minutes


def make_field(rng, width):
    """Return a smooth random image with a standard deviation of 1."""
    field = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), width)
    return field / field.std()


def make_scenes():
    """Yield the name, the clean channels and the noisy ones of each scene."""
    rng = np.random.default_rng(0)
    spectral = make_spectral(32, SIDE)
    yield "spectral, 32 bands", spectral.clean, np.asarray(spectral.noisy.data)

    cells = make_cells().clean[:SIDE, :SIDE]
    cells = (cells - cells.min()) / np.ptp(cells)
    lifetimes = 2 + np.tanh(make_field(rng, 5))
    decays = np.exp(-0.2 * np.arange(64)[:, None, None] / lifetimes)
    photons = (10 + 300 * cells) * decays / decays.sum(axis=0)
    yield "lifetime, 64 bins", photons, rng.poisson(photons).astype(np.uint16)

    gradients = rng.normal(size=(48, 3))
    gradients /= np.linalg.norm(gradients, axis=1, keepdims=True)
    fibres = np.stack([make_field(rng, 5) for _ in "xyz"])
    cosines = np.tensordot(gradients, fibres / np.linalg.norm(fibres, axis=0), axes=1)
    signal = (20 + 200 * cells) * np.exp(-0.7 - (0.8 + 0.7 * np.tanh(make_field(rng, 4))) * (cosines**2 - 1 / 3))
    yield "diffusion, 48 directions", signal, rng.normal(signal, 8).astype(np.float32)


def run_pca(noisy):
    """Yield the truncations of the channels, each scaled by its noise."""
    scales = np.diff(noisy, axis=2).std(axis=(1, 2), keepdims=True)
    means = noisy.mean(axis=(1, 2), keepdims=True)
    whitened = ((noisy - means) / scales).reshape(len(noisy), -1)
    spectra = np.linalg.eigh(whitened @ whitened.T).eigenvectors
    for rank in range(1, MAX_PCA_RANK + 1):
        kept = spectra[:, -rank:]
        yield means + scales * (kept @ (kept.T @ whitened)).reshape(noisy.shape)


def to_volume(planes):
    return planes.transpose(1, 2, 0)[:, :, None]


def run_mppca(noisy):
    from dipy.denoise.localpca import mppca

    for radius in MPPCA_RADII:
        yield mppca(to_volume(noisy), patch_radius=np.array([radius, radius, 0]))[:, :, 0].transpose(2, 0, 1)


def run_patch2self(noisy):
    from dipy.denoise.patch2self import patch2self

    b_values = np.full(len(noisy), 1000)
    restored = patch2self(to_volume(noisy), b_values, shift_intensity=False, version=1)
    yield restored.reshape(*noisy.shape[1:], -1).transpose(2, 0, 1)


def compare_quality():
    methods = {
        "napari-esure": lambda noisy: [ne.denoise(noisy, axes="CYX", progress=False)],
        "--joint none": lambda noisy: [ne.denoise(noisy, axes="CYX", joint="none", progress=False)],
        "PCA": lambda noisy: run_pca(noisy.astype(float)),
        "MP-PCA": lambda noisy: run_mppca(noisy.astype(float)),
        "Patch2Self": lambda noisy: run_patch2self(noisy.astype(float)),
    }
    print(f"| scene | input | {' | '.join(methods)} |")
    for name, clean, noisy in make_scenes():

        def psnr(result, clean=clean):
            return 10 * np.log10(clean.max() ** 2 / np.mean((result - clean) ** 2))

        cells = [name, f"{psnr(noisy):.1f}"]
        for method in methods.values():
            trials = []
            start = time.perf_counter()
            for result in method(noisy):
                trials.append((psnr(result), time.perf_counter() - start))
                start = time.perf_counter()
            cells.append("{:.1f} ({:.1f} s)".format(*max(trials)))
        print(f"| {' | '.join(cells)} |", flush=True)


def write_spectrum_image(path, count):
    """Write the bands of the sample, interpolated to so many channels, plane by plane."""
    bands = make_spectral(32, SIDE).clean
    weights = ndimage.zoom(np.eye(len(bands)), (count / len(bands), 1), order=1)
    rng = np.random.default_rng(0)

    def read(key):
        return rng.poisson(np.tensordot(weights[key[0]], bands[:, key[1], key[2]], axes=1)).astype(np.uint16)

    ne.write_stack(path, ne.Stack(LazyArray((count, SIDE, SIDE), np.dtype(np.uint16), read), "CYX"))


def denoise_file(source, joint):
    start = time.perf_counter()
    stack = ne.open_stack(source)
    denoiser = ne.train(stack, joint=joint, progress=False)
    ne.write_stack(source.with_name("restored.ome.tif"), denoiser.apply_lazily(stack, joint=joint))
    return f"{time.perf_counter() - start:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def compare_scaling():
    print("| channels | together | each alone |")
    for count in CHANNEL_COUNTS:
        cells = [str(count)]
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "noisy.ome.tif")
            write_spectrum_image(source, count)
            for joint in ("auto", "none") if count <= MAX_CHANNELS_ALONE else ("auto",):
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    cells.append(fresh.submit(denoise_file, source, joint).result())
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["quality", "scaling"])
    part = parser.parse_args().part
    warnings.simplefilter("ignore")
    if part != "scaling":
        compare_quality()
    if part != "quality":
        compare_scaling()


if __name__ == "__main__":
    main()
