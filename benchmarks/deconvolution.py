"""Time deconvolution beside other programs, and on a large stack.

peer:       the time to reach the best PSNR of scikit-image's richardson_lucy
iteration:  the time of one iteration beside RedLionfish, which must be installed
real:       the sharpness and the noise of a real widefield stack, beside 100 plain iterations of Richardson-Lucy
large:      the time and the peak memory of the command on a large stack

python benchmarks/deconvolution.py peer NOISY TRUTH --offset 100 --na 1.2 --wavelength 520 --immersion water
python benchmarks/deconvolution.py real STACK --na 1.45 --wavelength 461 --immersion 1.512 --steps 0.3 0.13
python benchmarks/deconvolution.py iteration
python benchmarks/deconvolution.py large SCRATCH
"""

import argparse
import resource
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import tifffile
import torch
from scipy import fft, ndimage, signal
from skimage.restoration import richardson_lucy

import napari_esure as ne
from napari_esure.reconstruction.choice import choose_reconstruction
from napari_esure.reconstruction.deconvolution.convolution import Convolution
from napari_esure.reconstruction.problem import Problem

OPTICS = {"na": 1.2, "wavelength": 520, "immersion": "water", "pixel_size": 0.1, "z_step": 0.25}  # of generated data

# The comparison with richardson_lucy. That pads with zeros, which spoils its borders, so it is also run with a PSF that
# is cut down, and with mirrored sides.
CUT_PSF_RADII = (12, 24, 24)  # voxels along z, y and x
MIRRORED_MARGIN = 32  # pixels
PEER_ITERATIONS = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # tried until the PSNR falls
EDGE_QUANTILE = 0.995  # of the slopes of a real stack, which stands for its steepest edges
OWN_ITERATIONS = (8, 16, 32, 64, None)  # None lets GSURE choose

# The large stack, which repeats one block of blurred points with new noise.
BLOCK_SIDE = 256  # pixels
BLOCK_MARGIN = 64  # pixels by which the block is wrapped around before it is blurred, so that its copies join
POINT_DENSITY = 1e-3  # points per voxel
POINT_PHOTONS = 4e4  # of each point
POINT_SIGMAS = (0.6, 1.1, 1.1)  # voxels along z, y and x
CAMERA_GAIN = 2  # counts per photon
CAMERA_OFFSET = 100  # counts
READ_NOISE = 3  # counts


def time_call(function, *arguments, **options):
    """Return what a function returns, and the seconds that it took."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def make_psf(stack, optics):
    return choose_reconstruction(stack, ne.ReconstructionSettings(**optics)).psf().data


def measure_psnr(result, truth, offset):
    """Return the PSNR after fitting a gain and an offset, since a widefield result has no natural scale."""
    line = np.polyfit(result.ravel().astype(float), truth.ravel(), deg=1)
    squared_error = np.mean((np.polyval(line, result) - truth) ** 2)
    return 10 * np.log10((truth.max() - offset) ** 2 / squared_error)


def run_richardson_lucy(light, psf, truth, offset):
    """Print the scores of scikit-image's function, and return its best PSNR and the seconds that this took."""
    middle = tuple(
        slice(max(size // 2 - radius, 0), size // 2 + radius + 1)
        for size, radius in zip(psf.shape, CUT_PSF_RADII, strict=True)
    )
    _, height, width = light.shape
    scores = []
    for name, kernel, margin in (("whole PSF", psf, 0), ("cut PSF, mirrored sides", psf[middle], MIRRORED_MARGIN)):
        padded = np.pad(light, [(0, 0), (margin, margin), (margin, margin)], mode="symmetric")
        previous_psnr = -np.inf
        for iterations in PEER_ITERATIONS:
            result, seconds = time_call(richardson_lucy, padded, kernel / kernel.sum(), iterations, clip=False)
            psnr = measure_psnr(result[:, margin : margin + height, margin : margin + width], truth, offset)
            print(f"richardson_lucy, {name}, {iterations} iterations: {psnr:.2f} dB in {seconds:.1f} s", flush=True)
            scores.append((psnr, seconds))
            if psnr < previous_psnr:
                break
            previous_psnr = psnr
    return max(scores)


def compare_with_peer(noisy, truth, offset, **optics):
    """Print the PSNR and the time of both programs, for several numbers of iterations."""
    stack = ne.open_stack(noisy)
    truth = tifffile.imread(truth).astype(float)
    light = (stack.data[:].astype(np.float32) - offset).clip(0)
    peer_psnr, peer_seconds = run_richardson_lucy(light, make_psf(stack, optics), truth, offset)

    ne.reconstruct(light[:, :32, :32], psf=np.ones((3, 3)), iterations=1, steps=1)  # keeps start-up out of the times
    for iterations in OWN_ITERATIONS:
        steps = 1 if iterations else None
        result, seconds = time_call(ne.reconstruct, stack, offset=offset, iterations=iterations, steps=steps, **optics)
        psnr = measure_psnr(result, truth, offset)
        line = f"napari-esure, {iterations or 'default'} iterations: {psnr:.2f} dB in {seconds:.1f} s"
        if psnr >= peer_psnr:
            line += f"; {seconds / peer_seconds:.2f} times the time of its best"
        print(line, flush=True)


def iterate_richardson_lucy(light, psf, count, *, has_momentum):
    """Yield the images of Richardson-Lucy. The sides are mirrored, and nothing lies beyond the ends."""
    shape = (2 * light.shape[0], *(side + 2 * MIRRORED_MARGIN for side in light.shape[1:]))
    kernel = np.zeros(shape, np.float32)
    offsets = np.ix_(*((np.arange(size) - size // 2) % side for size, side in zip(psf.shape, shape, strict=True)))
    np.add.at(kernel, offsets, psf)
    transfer = fft.rfftn(kernel)

    def blur(volume):  # the PSF is symmetric, so this is its own adjoint
        return fft.irfftn(fft.rfftn(volume, shape) * transfer, shape)[: len(light)]

    padded = np.pad(
        light, [(0, 0), (MIRRORED_MARGIN, MIRRORED_MARGIN), (MIRRORED_MARGIN, MIRRORED_MARGIN)], "symmetric"
    )
    coverage = blur(np.ones_like(padded))
    image = np.full_like(padded, padded.mean())
    extrapolated = image
    for iteration in range(count):
        previous = image
        image = extrapolated * blur(padded / blur(extrapolated)) / coverage
        momentum = iteration / (iteration + 3) if has_momentum else 0
        extrapolated = np.maximum(image + momentum * (image - previous), image / 2)
        yield image[:, MIRRORED_MARGIN:-MIRRORED_MARGIN, MIRRORED_MARGIN:-MIRRORED_MARGIN]


def describe_real(volume, is_object, is_empty):
    """Return the steepness of a volume's edges along X and along Z, and its grain, over its contrast."""
    contrast = np.median(volume[is_object]) - np.median(volume[is_empty])
    smooth = ndimage.gaussian_filter(volume, (0, 1, 1))  # so that noise does not pass for sharpness
    along_z, _, along_x = (np.quantile(np.abs(slope), EDGE_QUANTILE) / contrast for slope in np.gradient(smooth))
    grain = volume - smooth
    noises = [np.median(np.abs(grain[where])) / contrast for where in (is_empty, is_object)]
    return f"edges {along_x:.3f} in X and {along_z:.3f} in Z; grain {noises[0]:.4f} outside and {noises[1]:.4f} inside"


def compare_on_real_stack(path, steps, **optics):
    """Print the figures of the raw stack and of both results. The peer gets the nominal PSF."""
    raw = tifffile.imread(path).astype(np.float32)
    stack = ne.Stack(raw, "ZYX", {"Z": steps[0], "Y": steps[1], "X": steps[1]})
    ours, seconds = time_call(ne.reconstruct, stack, progress=False, **optics)
    light = (raw - ours.min()).clip(0)
    (peer,) = deque(iterate_richardson_lucy(light, make_psf(stack, optics), 100, has_momentum=False), maxlen=1)
    smooth = ndimage.gaussian_filter(raw, 2)
    regions = (smooth > np.quantile(smooth, 0.9), smooth < np.quantile(smooth, 0.3))
    for name, volume in (("raw", raw), ("Richardson-Lucy", peer), (f"napari-esure, in {seconds:.0f} s", ours)):
        print(f"{name}: {describe_real(volume, *regions)}")


def time_iteration(shape, count=8):
    """Print the time of one iteration of both programs, on one core and without the time to set up."""
    from RedLionfishDeconv.RLDeconv3DScipy import doRLDeconvolution

    torch.set_num_threads(1)
    volume = np.random.default_rng(0).poisson(20, shape).astype(np.float32)
    y = torch.from_numpy(volume[None])
    for microscope in ("widefield", "confocal"):
        psf = make_psf(ne.Stack(volume, "ZYX"), OPTICS | {"microscope": microscope})[...].astype(np.float32)
        operator = Convolution(psf, shape, y.device)
        images = Problem(operator, y, valid=torch.ones_like(y), target=y, gain=0.1, lower_bound=0.0).iterate()
        next(images)
        start = time.perf_counter()
        for _ in range(count):
            next(images)
        own_seconds = time.perf_counter() - start

        # RedLionfish needs a PSF that is no larger than the volume.
        corner = np.maximum(np.subtract(psf.shape, shape) // 2, 0)
        cut_psf = psf[tuple(slice(first, first + size) for first, size in zip(corner, shape, strict=True))]
        _, seconds_for_one = time_call(doRLDeconvolution, volume, cut_psf, niter=1)
        _, seconds_for_more = time_call(doRLDeconvolution, volume, cut_psf, niter=1 + count)

        ours = own_seconds / count / volume.size * 1e9
        theirs = (seconds_for_more - seconds_for_one) / count / volume.size * 1e9
        print(f"{microscope} {shape}: {ours:.0f} ns for each voxel and iteration; RedLionfish {theirs:.0f}", flush=True)


def write_large_stack(path, shape):
    """Write a camera's image of blurred points as a TIFF, plane by plane."""
    rng = np.random.default_rng(0)
    has_point = rng.random((shape[0], BLOCK_SIDE, BLOCK_SIDE)) < POINT_DENSITY
    points = ndimage.gaussian_filter(POINT_PHOTONS * has_point, POINT_SIGMAS)
    psf = make_psf(ne.Stack(points[:, :BLOCK_MARGIN, :BLOCK_MARGIN], "ZYX"), OPTICS)
    margins = (BLOCK_MARGIN, BLOCK_MARGIN)
    blurred = signal.fftconvolve(np.pad(points, [(0, 0), margins, margins], mode="wrap"), psf, mode="same")
    block = blurred[:, BLOCK_MARGIN:-BLOCK_MARGIN, BLOCK_MARGIN:-BLOCK_MARGIN].clip(0)

    volume = tifffile.memmap(path, shape=tuple(shape), dtype="uint16", imagej=True, metadata={"axes": "ZYX"})
    for plane, expected in zip(volume, block, strict=True):
        photons = rng.poisson(np.tile(expected, np.array(shape[1:]) // BLOCK_SIDE))
        plane[:] = rng.normal(CAMERA_GAIN * photons + CAMERA_OFFSET, READ_NOISE).round()
    volume.flush()


def time_large_stack(scratch, shape, iterations):
    """Print the time and the peak memory that the command takes for a generated stack."""
    source = scratch / "blurred.tif"
    write_large_stack(source, shape)
    command = [sys.executable, "-m", "napari_esure", "reconstruct", source, "-o", scratch / "sharp.tif", "--overwrite"]
    for name, value in OPTICS.items():
        command += [f"--{name.replace('_', '-')}", str(value)]
    if iterations:
        command += ["--iterations", str(iterations)]
    _, seconds = time_call(subprocess.run, command, check=True)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"napari-esure on {shape}: {seconds:.0f} s, {peak_gigabytes:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)

    peer = commands.add_parser("peer")
    peer.set_defaults(run=compare_with_peer)
    peer.add_argument("noisy", type=Path)
    peer.add_argument("truth", type=Path)
    peer.add_argument("--offset", type=float, required=True)
    peer.add_argument("--na", type=float, required=True)
    peer.add_argument("--wavelength", type=float, required=True)
    peer.add_argument("--immersion", required=True)

    real = commands.add_parser("real")
    real.set_defaults(run=compare_on_real_stack)
    real.add_argument("path", type=Path)
    real.add_argument("--steps", type=float, nargs=2, required=True, help="along Z and in the plane, in µm")
    real.add_argument("--na", type=float, required=True)
    real.add_argument("--wavelength", type=float, required=True)
    real.add_argument("--immersion", required=True)

    large = commands.add_parser("large")
    large.set_defaults(run=time_large_stack)
    large.add_argument("scratch", type=Path)
    large.add_argument("--shape", type=int, nargs=3, default=(60, 2048, 2048))
    large.add_argument("--iterations", type=int)

    iteration = commands.add_parser("iteration")
    iteration.set_defaults(run=time_iteration)
    iteration.add_argument("--shape", type=int, nargs=3, default=(24, 384, 384))

    arguments = vars(parser.parse_args())
    run = arguments.pop("run")
    run(**arguments)


if __name__ == "__main__":
    main()
