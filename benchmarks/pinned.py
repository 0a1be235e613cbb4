"""Show that a change to the code leaves every result as it was.

    python benchmarks/pinned.py FILE.json [RUN ...]

It makes seeded runs of the script on every kind of data. The first call writes their pixels' checksums, their messages
and their model files to FILE. Later calls name what differs from that. Both must run on one machine, with the
same OMP_NUM_THREADS.
"""

import argparse
import contextlib
import hashlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from scipy import fft, ndimage
from typer.testing import CliRunner

from napari_esure.cli import app
from napari_esure.data import sample_images

DENOISE = "denoise -o result.npy --save-model model.safetensors --steps 3 --json"
RECONSTRUCT = "reconstruct -o result.npy --steps 2 --json"
RUNS = {
    "gaussian": f"{DENOISE} gaussian.npy --method sure --residual residual.npy --error-map error.npy",
    "camera": f"{DENOISE} camera.npy --strength 0.8 --dtype same",
    "counts": f"{DENOISE} counts.npy",
    "correlated": f"{DENOISE} correlated.npy --divergence exact",
    "faulty": f"{DENOISE} faulty.npy --remove outliers,offsets,ripple",
    "mosaic": f"{DENOISE} mosaic.npy",
    "noise-map": f"{DENOISE} uneven.npy",
    "masked": f"{DENOISE} masked.npy --network dncnn",
    "colour": f"{DENOISE} colour.npy --axes YXS --blind 5 30",
    "channels": f"{DENOISE} channels.npy --axes ZCYX",
    "movie": f"{DENOISE} movie.npy --axes TYX --register",
    "repeats": f"{DENOISE} repeats.npy --axes TYX --repeats T --merge",
    "pair": f"{DENOISE} gaussian.npy --pair second.npy --reference clean.npy",
    "dark": f"{DENOISE} camera.npy --dark dark.npy",
    "complex": f"{DENOISE} complex.npy",
    "speckle": f"{DENOISE} speckle.npy",
    "rician": f"{DENOISE} rician.npy --noise rician",
    "estimate": "estimate faulty.npy --json",
    "deconvolution": f"{RECONSTRUCT} volume.npy --axes ZYX --na 1.2 --immersion water --wavelength 520 "
    "--pixel-size 0.1 --z-step 0.3 --iterations 6",
    "psf": f"{RECONSTRUCT} camera.npy --psf psf.npy",
    "k-space": f"{RECONSTRUCT} kspace.npy --mask mask.npy",
}
OUTPUTS = ("result.npy", "residual.npy", "error.npy")
CLOCK_KEYS = {"seconds", "training_seconds", "history", "checksum"}  # these hold times, which differ between runs


def make_inputs():
    """Return each input's array by its name."""
    rng = np.random.default_rng(0)
    camera, clean = sample_images.make_cells(128)
    photons = (clean - 100) / 2

    def noise(sigma, shape=clean.shape):
        return rng.normal(0, sigma, shape)

    faulty = sample_images.make_cells(256).noisy.data + noise(3, (256, 1))
    faulty[rng.random(faulty.shape) < 0.001] += 400
    masked = clean + noise(5)
    masked[:30, :50] = np.nan
    mask = np.zeros(clean.shape, bool)
    mask[::3] = True
    mask[54:74] = True
    kspace = fft.fftshift(fft.fft2(fft.ifftshift(photons), norm="ortho"))
    return {
        "clean": clean,
        "gaussian": clean + noise(5),
        "second": clean + noise(5),
        "camera": camera.data,
        "dark": noise(2, (12, *clean.shape)) + noise(1) + 100,
        "counts": rng.poisson(photons / 3).astype(np.uint16),
        "correlated": clean + ndimage.gaussian_filter(noise(15), 0.7),
        "faulty": faulty,
        "mosaic": rng.poisson((20 + photons) * np.tile([[1, 0.6], [0.6, 0.4]], (64, 64))).astype(np.uint16),
        "uneven": sample_images.make_cells(256).clean + noise(1, (256, 256)) * np.linspace(3, 9, 256),
        "masked": masked,
        "colour": np.stack([clean, clean.T, clean[::-1]], -1) + noise(5, (*clean.shape, 3)),
        "channels": sample_images.make_two_stains(4, 96).noisy.data,
        "movie": sample_images.make_calcium_movie(70, 64, motion=2).noisy.data,
        "repeats": clean + noise(8, (4, *clean.shape)),
        "complex": sample_images.make_complex_rf(128).noisy.data,
        "speckle": sample_images.make_speckled_radar(128).noisy.data,
        "rician": np.abs(photons + noise(2) + 1j * noise(2)),
        "volume": sample_images.make_cell_stack(8, 64).noisy.data,
        "psf": ndimage.gaussian_filter(np.pad([[1.0]], 5), 1.2),
        "kspace": ((kspace + noise(0.3) + 1j * noise(0.3)) * mask).astype(np.complex64),
        "mask": mask,
    }


def checksum(array):
    """Return a short digest of an array's type and values."""
    return f"{array.dtype} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def without_times(fields):
    """Return what was parsed from JSON, less the entries that depend on the clock."""
    if not isinstance(fields, dict):
        return fields
    return {key: without_times(value) for key, value in fields.items() if key not in CLOCK_KEYS}


def describe_model(path):
    """Return a model file's header, and a checksum of its named weights."""
    with safe_open(path, "numpy") as file:
        names = sorted(file.keys())
        weights = np.concatenate([file.get_tensor(name).ravel() for name in names])
        header = {key: without_times(json.loads(text)) for key, text in file.metadata().items() if text[0] == "{"}
    return {"header": header, "names": checksum(np.array(names)), "weights": checksum(weights)}


def pin(command):
    """Run the script in the current folder, and return all that it made."""
    done = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    if done.exit_code:
        raise SystemExit(f"{command}\n{done.output}")
    made = {"answer": without_times(json.loads(done.stdout)), "messages": done.stderr.splitlines()}
    for path in filter(Path.exists, map(Path, OUTPUTS)):
        made[path.name] = checksum(np.load(path))
        path.unlink()
    for path in Path().glob("*.safetensors"):
        made["model"] = describe_model(path)
        path.unlink()
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, array in make_inputs().items():
            np.save(f"{name}.npy", array)
        now = {name: pin(RUNS[name]) for name in arguments.runs}
    if not arguments.file.exists():
        arguments.file.write_text(json.dumps(now, indent=1))
        print(f"{len(now)} runs are pinned.")
        return

    pinned = json.loads(arguments.file.read_text())
    changes = [(name, part) for name in now for part in pinned[name] if now[name].get(part) != pinned[name][part]]
    for name, part in changes:
        print(f"{name}, {part}:\n  was {pinned[name][part]}\n  now {now[name].get(part)}")
    print(f"{len(changes)} changes in {len(now)} runs.")
    sys.exit(bool(changes))


if __name__ == "__main__":
    main()
