"""Time and PSNR beside Anscombe + BM3D, Noise2Void and an earlier commit, as whole processes on the same cores.

    pip install bm3d careamics        # for this benchmark only; bm3d is for non-commercial use
    python benchmarks/speed.py NOISY REFERENCE [NOISY REFERENCE ...] [--noise2void N] [--earlier COMMIT]

The images are 8-bit planes. Noise2Void takes minutes, and is run on the first N of them. The first reference is also
the scene of a simulated stack, movie and folder, to which a model is applied.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from skimage.io import imread

HERE = Path(__file__).parent
PRODUCT = [sys.executable, "-m", "napari_esure"]
PLANES, FRAMES, FILES = 200, 1000, 40  # the last two are of a quarter of the scene
COMPARED = 12  # planes, with 8 passes
COUNTS_A_PHOTON = 8


def timed(*command, **environment):
    """Seconds, and the number of cores that were busy. No command gets a GPU."""
    start, before = time.perf_counter(), sum(os.times()[2:4])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
    subprocess.run([*map(str, command)], check=True, capture_output=True, env=environment)
    seconds = time.perf_counter() - start
    return seconds, (sum(os.times()[2:4]) - before) / seconds


def psnr(restored, reference):
    return 10 * np.log10(255**2 / np.mean((restored - reference) ** 2))


def race(name, runs, result, reference):
    """Prints each run's time as a multiple of the first's, and returns the times."""
    times = {}
    for label, command in runs.items():
        seconds = times[label] = timed(*command)[0]
        score, ratio = psnr(np.load(result), reference), seconds / next(iter(times.values()))
        print(f"{name:22}{label:12}{score:6.2f} dB {seconds:6.1f} s {ratio:5.2f} ×", flush=True)
    return times


def apply_to_many(scratch, frame, model, scene, bm3d_rate, commit):
    """The earlier commit applies a model of its own."""
    subprocess.run(["git", "archive", "-o", scratch / "earlier.tar", commit, "src"], check=True, cwd=HERE.parent)
    subprocess.run(["tar", "xf", "earlier.tar"], check=True, cwd=scratch)
    earlier, its_model = {"PYTHONPATH": str(scratch / "src")}, scratch / "earlier.safetensors"
    timed(*PRODUCT, "train", frame, "-o", its_model, "--steps", 1, **earlier)

    rng, photons = np.random.default_rng(0), scene.clip(0) / COUNTS_A_PHOTON
    quarter, (stack, movie, folder) = (
        photons[:256, :256],
        (scratch / name for name in ("stack.npy", "movie.npy", "folder")),
    )
    np.save(stack, [rng.poisson(photons).astype(np.uint16) for _ in range(PLANES)])
    np.save(movie, [rng.poisson(quarter).astype(np.uint16) for _ in range(FRAMES)])
    folder.mkdir()
    for number in range(FILES):
        np.save(folder / f"{number}.npy", rng.poisson(quarter).astype(np.uint16))
    jobs = {
        stack: ("QYX", PLANES * photons.size),
        movie: ("TYX", FRAMES * quarter.size),
        folder: ("YX", FILES * quarter.size),
    }
    for source, (axes, pixels) in jobs.items():
        options = source, "-o", source.with_stem(f"{source.stem}_out"), "--overwrite", "--axes", axes
        before, _ = timed(*PRODUCT, "apply", its_model, *options, **earlier)
        seconds, cores = timed(*PRODUCT, "apply", model, *options)
        rate = pixels / seconds
        speeds = f"{rate / 1e6:.2f} Mpx/s, {rate / bm3d_rate:.1f} times BM3D, {before / seconds:.2f} times {commit}"
        print(f"{source.stem}: {seconds:.1f} s on {cores:.2f} cores, {speeds}", flush=True)
    options = "--overwrite", "--axes", "QYX", "--passes", 8
    np.save(some := scratch / "some.npy", np.load(stack)[:COMPARED])
    timed(*PRODUCT, "apply", model, some, "-o", best := scratch / "best.npy", *options)
    loss = psnr(np.load(best), photons) - psnr(np.load(scratch / "stack_out.npy")[:COMPARED], photons)
    print(f"the stack is {loss:.3f} dB below 8 passes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--noise2void", type=int, default=0)
    parser.add_argument("--earlier", default="2b55201")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, result, model = (Path(scratch, name) for name in ("in.npy", "out.npy", "model.safetensors"))
        files = [source, "-o", result, "--overwrite"]
        peers = [args.peer_python, HERE / "peers.py", source, result]
        for number, (noisy_path, reference_path) in enumerate(zip(args.images[::2], args.images[1::2], strict=True)):
            noisy, reference = imread(noisy_path), imread(reference_path).astype(float)
            gain_and_offset = np.polyfit(reference.ravel(), noisy.ravel(), 1)  # exposures differ in these
            reference = np.polyval(gain_and_offset, reference)
            np.save(source, noisy)
            runs = {
                "default": [*PRODUCT, "denoise", *files, "--save-model", model],
                "one pass": [*PRODUCT, "apply", model, *files, "--passes", 1],  # what a large stack gets
                "BM3D": peers,
            }
            runs |= {"Noise2Void": [*peers, 100]} if number < args.noise2void else {}
            times = race(noisy_path.stem, runs, result, reference)
            if number == 0:
                apply_to_many(Path(scratch), source, model, reference, noisy.size / times["BM3D"], args.earlier)


if __name__ == "__main__":
    main()
