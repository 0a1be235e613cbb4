"""The time that `apply` takes on several kinds of job, through the script and the library.

    python benchmarks/applying.py [--beside SOURCE] [--device DEVICE] [--rounds N] [JOB ...]

SOURCE is the `src` folder of another commit, which is timed in turn with this one. The script's time is the whole
process's. The library's leaves out starting Python and checking the result, and restoring alone also leaves out
measuring the noise. Each figure is the median over the rounds.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

from napari_esure.data.sample_images import make_cells

# Each job's shape and axes. With the axes YX, it is a folder that holds a file for each plane.
JOBS = {
    "planes": ((64, 512, 512), "QYX"),
    "movie": ((300, 256, 256), "TYX"),
    "camera-movie": ((128, 512, 512), "TYX"),
    "folder": ((40, 256, 256), "YX"),
    "tiny-files": ((200, 64, 64), "YX"),
    "tiny-movie": ((500, 16, 16), "TYX"),
    "tiny-planes": ((500, 16, 16), "QYX"),
}
IN_LIBRARY = """
import sys, time, pathlib, warnings, napari_esure as ne
warnings.simplefilter("ignore")
model, source, axes, device = sys.argv[1:]
denoiser = ne.Denoiser.load(model, device=device)
source = pathlib.Path(source)
files = sorted(source.iterdir()) if source.is_dir() else [source]
start = time.perf_counter()
results = [denoiser.apply_lazily(file, axes=axes, progress=False) for file in files]
measured = time.perf_counter()
for result in results:
    ne.write_stack(pathlib.Path(model).with_name("result.npy"), result)
print(time.perf_counter() - start, time.perf_counter() - measured)
"""


def run_python(source, *arguments):
    """Return the seconds that a process takes, and what it prints."""
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is not compiled anew in every run
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, check=True)
    return time.perf_counter() - start, done.stdout


def write_input(folder, name):
    """Write counted photons, or a camera's frames. Return the path of the input and of one file to train on."""
    (count, height, width), axes = JOBS[name]
    scene = make_cells(512).clean[-height:, -width:]
    rng = np.random.default_rng(0)
    counts = rng.poisson(2 + 20 * scene / scene.max(), (count, height, width)).astype(np.uint16)
    if name == "camera-movie":
        counts = rng.normal(100 + 2 * counts, 3).round().astype(np.uint16)
    if axes != "YX":
        tifffile.imwrite(folder / "input.tif", counts)
        tifffile.imwrite(folder / "training.tif", counts[:8, :128, :128])
        return folder / "input.tif", folder / "training.tif"
    (folder / "input").mkdir()
    for number, plane in enumerate(counts):
        tifffile.imwrite(folder / "input" / f"{number}.tif", plane)
    return folder / "input", folder / "input" / "0.tif"


def time_job(name, source, device):
    """Return the seconds through the script, through the library, and for restoring alone."""
    axes = JOBS[name][1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data, training = write_input(folder, name)
        model = folder / "model.safetensors"
        output = folder / ("results" if data.is_dir() else "result.tif")
        options = "--axes", axes, "--device", device
        run_python(source, "-m", "napari_esure", "train", training, "-o", model, "--steps", 1, *options)
        script, _ = run_python(source, "-m", "napari_esure", "apply", model, data, "-o", output, *options)
        _, printed = run_python(source, "-c", IN_LIBRARY, model, data, axes, device)
    return np.array([script, *map(float, printed.split())])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.jobs:
        sources = [None, arguments.beside] if arguments.beside else [None]
        # This is (round, source, way of timing).
        seconds = np.array(
            [[time_job(name, each, arguments.device) for each in sources] for _ in range(arguments.rounds)]
        )
        line = "{:12} script {:.1f} s, library {:.2f} s, restoring alone {:.2f} s".format(
            name, *np.median(seconds[:, 0], 0)
        )
        if arguments.beside:
            ratios = np.median(seconds[:, 1] / seconds[:, 0], 0)
            line += "; {:.2f}, {:.2f} and {:.2f} times as fast".format(*ratios)
        print(line, flush=True)


if __name__ == "__main__":
    main()
