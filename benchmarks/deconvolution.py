"""Deconvolution beside its peers: the time to richardson_lucy's best PSNR, that of an iteration, and a large stack.

python benchmarks/deconvolution.py peer NOISY TRUTH --offset 100 --na 1.2 --wavelength 520 --immersion water
python benchmarks/deconvolution.py iteration  # beside RedLionfish, which must be installed
python benchmarks/deconvolution.py large SCRATCH
"""

import argparse
import itertools
import resource
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import tifffile
import torch
from scipy import ndimage, signal
from skimage.restoration import richardson_lucy

import napari_esure as ne
from napari_esure.reconstruction.choice import choose_reconstruction
from napari_esure.reconstruction.deconvolution.convolution import Convolution
from napari_esure.reconstruction.problem import Problem

OPTICS = {"na": 1.2, "wavelength": 520, "immersion": "water", "pixel_size": 0.1, "z_step": 0.25}


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def psf_for(stack, optics):
    return choose_reconstruction(stack, ne.ReconstructionSettings(**optics)).psf().data


def peer(noisy, truth, offset, **optics):
    """A widefield result has no natural scale, so each is scored after a fitted gain and offset."""
    stack, truth = ne.open_stack(noisy), tifffile.imread(truth).astype(float)

    def psnr(result):
        fitted = np.polyval(np.polyfit(result.ravel().astype(float), truth.ravel(), 1), result)
        return 10 * np.log10((truth.max() - offset) ** 2 / np.mean((fitted - truth) ** 2))

    light, psf, best = (stack.data[:].astype(np.float32) - offset).clip(0), psf_for(stack, optics), (-np.inf,)
    # It pads with zeros, which spoils its borders. So it also gets a PSF that is cut down, and mirrored sides.
    small = psf[
        *(
            slice(max(size // 2 - half, 0), size // 2 + half + 1)
            for size, half in zip(psf.shape, (12, 24, 24), strict=True)
        )
    ]
    for name, kernel, margin in (("whole PSF", psf, 0), ("cut PSF, mirrored sides", small, 32)):
        padded, last = np.pad(light, [(0, 0), (margin, margin), (margin, margin)], "symmetric"), -np.inf
        for iterations in (2**power for power in range(9)):
            result, seconds = timed(richardson_lucy, padded, kernel / kernel.sum(), iterations, clip=False)
            score = psnr(result[:, margin : margin + light.shape[1], margin : margin + light.shape[2]])
            print(f"richardson_lucy, {name}, {iterations} iterations: {score:.2f} dB in {seconds:.1f} s", flush=True)
            best = max(best, (score, seconds))
            if score < last:
                break
            last = score
    ne.reconstruct(light[:, :32, :32], psf=np.ones((3, 3)), iterations=1, steps=1)  # start-up
    for iterations in (8, 16, 32, 64, None):
        result, seconds = timed(
            ne.reconstruct, stack, offset=offset, iterations=iterations, steps=iterations and 1, **optics
        )
        reached = f"; {seconds / best[1]:.2f} times the time of its best" * bool(psnr(result) >= best[0])
        print(
            f"napari-esure, {iterations or 'default'} iterations: {psnr(result):.2f} dB in {seconds:.1f} s{reached}",
            flush=True,
        )


def iteration(shape, count=8):
    """Both run on one core, and the time to set up is taken off."""
    from RedLionfishDeconv.RLDeconv3DScipy import doRLDeconvolution

    torch.set_num_threads(1)
    volume = np.random.default_rng(0).poisson(20, shape).astype(np.float32)
    y = torch.from_numpy(volume[None])
    for microscope in ("widefield", "confocal"):
        psf = psf_for(ne.Stack(volume, "ZYX"), OPTICS | {"microscope": microscope})[...].astype(np.float32)
        descent = Problem(Convolution(psf, shape, y.device), y, torch.ones_like(y), y, gain=0.1, floor=0.0).descent()
        next(descent)
        _, ours = timed(deque, itertools.islice(descent, count), maxlen=0)
        # RedLionfish needs a PSF that is no larger than the volume.
        starts = np.maximum(np.subtract(psf.shape, shape) // 2, 0)
        cut = psf[*map(slice, starts, starts + shape)]
        _, few = timed(doRLDeconvolution, volume, cut, niter=1)
        _, many = timed(doRLDeconvolution, volume, cut, niter=1 + count)
        ours, theirs = np.array([ours, many - few]) / count / volume.size * 1e9
        print(f"{microscope} {shape}: {ours:.0f} ns for each voxel and iteration; RedLionfish {theirs:.0f}", flush=True)


def large(scratch, shape, iterations):
    """The stack repeats one block of blurred points, with new noise."""
    rng, block = np.random.default_rng(0), (shape[0], 256, 256)
    points = ndimage.gaussian_filter(2e4 * (rng.random(block) < 1e-3), (0.6, 1.1, 1.1))
    psf = psf_for(ne.Stack(points[:, :64, :64], "ZYX"), OPTICS)
    photons = signal.fftconvolve(np.pad(points, [(0, 0), (64, 64), (64, 64)], "wrap"), 2 * psf, "same")[
        :, 64:-64, 64:-64
    ]
    source, target = scratch / "blurred.tif", scratch / "sharp.tif"
    volume = tifffile.memmap(source, shape=tuple(shape), dtype="uint16", imagej=True, metadata={"axes": "ZYX"})
    for plane, expected in zip(volume, photons.clip(0), strict=True):
        plane[:] = rng.normal(2 * rng.poisson(np.tile(expected, np.array(shape[1:]) // 256)) + 100, 3).round()
    volume.flush()
    options = [word for name, value in OPTICS.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    options += ["--iterations", str(iterations)] * bool(iterations)
    command = [sys.executable, "-m", "napari_esure", "reconstruct", source, "-o", target, "--overwrite", *options]
    _, seconds = timed(subprocess.run, command, check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"napari-esure on {shape}: {seconds:.0f} s, {peak:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kinds = parser.add_subparsers(required=True)
    (first := kinds.add_parser("peer")).set_defaults(run=peer)
    for name in ("noisy", "truth"):
        first.add_argument(name, type=Path)
    for name, kind in (("--offset", float), ("--na", float), ("--wavelength", float), ("--immersion", str)):
        first.add_argument(name, type=kind, required=True)
    (second := kinds.add_parser("large")).set_defaults(run=large)
    second.add_argument("scratch", type=Path)
    second.add_argument("--shape", type=int, nargs=3, default=(60, 2048, 2048))
    second.add_argument("--iterations", type=int)
    (third := kinds.add_parser("iteration")).set_defaults(run=iteration)
    third.add_argument("--shape", type=int, nargs=3, default=(24, 384, 384))
    given = vars(parser.parse_args())
    given.pop("run")(**given)
