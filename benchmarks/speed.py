"""Time and PSNR beside Anscombe + BM3D and CAREamics Noise2Void, as whole processes on the same cores.

    pip install bm3d careamics        # for this benchmark only; bm3d is for non-commercial use
    python benchmarks/speed.py NOISY REFERENCE [NOISY REFERENCE ...] [--noise2void N]

The images are 8-bit planes. Noise2Void takes minutes, and can be limited to the first N of them.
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
PLANES = 160


def timed(*command):
    """With no GPU for any of them."""
    start = time.perf_counter()
    subprocess.run([*map(str, command)], check=True, capture_output=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    return time.perf_counter() - start


def psnr(restored, reference):
    return 10 * np.log10(255**2 / np.mean((restored - reference) ** 2))


def race(name, runs, result, reference):
    """Prints each run's time as a multiple of the first's, and returns the times."""
    times = {}
    for label, command in runs.items():
        seconds = times[label] = timed(*command)
        score, ratio = psnr(np.load(result), reference), seconds / next(iter(times.values()))
        print(f"{name:22}{label:12}{score:6.2f} dB {seconds:6.1f} s {ratio:5.1f} ×", flush=True)
    return times


def apply_to_stack(model, scene, source, result, bm3d_rate):
    """A time series of simulated exposures of one scene."""
    import napari_esure as ne

    rng, photons = np.random.default_rng(0), scene.clip(0) / 8
    np.save(source, np.stack([rng.poisson(photons).astype(np.uint16) for _ in range(PLANES)]))
    command = [*PRODUCT, "apply", model, source, "-o", result, "--overwrite", "--axes", "TYX", "--device", "cpu"]
    rate = PLANES * scene.size / timed(*command)
    best = ne.Denoiser.load(model, device="cpu").apply_lazily(np.load(source), axes="TYX", passes=8).data[40::40]
    loss = psnr(best, photons) - psnr(np.load(result)[40::40], photons)
    print(f"apply: {rate / 1e6:.2f} Mpx/s, {rate / bm3d_rate:.0f} times BM3D; {loss:.2f} dB below 8 passes", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--noise2void", type=int, default=99)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, result, model = (Path(scratch, name) for name in ("in.npy", "out.npy", "model.safetensors"))
        files = [source, "-o", result, "--overwrite", "--device", "cpu"]
        peers = [args.peer_python, HERE / "peers.py", source, result]
        for number, (noisy_path, reference_path) in enumerate(zip(args.images[::2], args.images[1::2], strict=True)):
            noisy, reference = imread(noisy_path), imread(reference_path).astype(float)
            gain_and_offset = np.polyfit(reference.ravel(), noisy.ravel(), 1)  # exposures differ in these
            reference = np.polyval(gain_and_offset, reference)
            np.save(source, noisy)
            runs = {
                "default": [*PRODUCT, "denoise", *files, "--save-model", model],
                "two passes": [*PRODUCT, "apply", model, *files, "--passes", 2],  # what a large stack gets
                "quick": [*PRODUCT, "denoise", *files, "--time", 2, "--passes", 2],
                "BM3D": peers,
            }
            runs |= {"Noise2Void": [*peers, 100]} if number < args.noise2void else {}
            times = race(noisy_path.stem, runs, result, reference)
            if number == 0:
                apply_to_stack(model, reference, source, result, noisy.size / times["BM3D"])
    subprocess.run([sys.executable, HERE / "throughput.py", "cpu"], check=True)


if __name__ == "__main__":
    main()
