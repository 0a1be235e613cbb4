"""Peak memory and time against file size: for many planes, for one huge plane, and for a long movie that moves.

    python benchmarks/memory.py SCRATCH_FOLDER [--gigabytes 2.1] [--only planes|plane|movie|whole]

Each file is trained on for a few steps, and restored by a stand-in for the network, so that the time is that of
measuring, reading, aligning, tiling and writing. A small file goes through the whole network too.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.sample_images import make_cells


def write_noisy(path, shape, moves):
    scene, rng = make_cells().clean, np.random.default_rng(0)
    shifts = moves * rng.normal(0, 0.5, (shape[0], 2)).cumsum(0).round().astype(int)

    def read(key):
        places = zip(shape[1:], key[1:], shifts[key[0]], strict=True)
        y, x = ((np.arange(side)[part] + shift) % len(scene) for side, part, shift in places)
        return scene[np.ix_(y, x)] + 5 * rng.standard_normal((len(y), len(x)), np.float32)

    ne.write_stack(path, ne.Stack(LazyArray(shape, np.dtype(np.float32), read), "TYX"))


def nearest_mean(y, noise, neighbours, *orientations):
    return y if neighbours is None else neighbours.planes[:, :2].mean(1)


def restore(source, target, is_whole):
    start, stack = time.perf_counter(), ne.open_stack(source)
    denoiser = ne.train(stack, steps=3)
    trained = time.perf_counter()
    if not is_whole:
        denoiser.model.forward = nearest_mean
    ne.write_stack(target, denoiser.apply_lazily(stack, passes=1))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, trained - start, time.perf_counter() - trained


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2.1)
    parser.add_argument("--only", choices=["planes", "plane", "movie", "whole"])
    args = parser.parse_args()
    source, target = args.folder / "noisy.tif", args.folder / "restored.tif"
    sizes = args.gigabytes * 1e9 / 40, args.gigabytes * 1e9 / 4
    runs = [("planes", (round(pixels / 2**20), 1024, 1024)) for pixels in sizes]
    runs += [("plane", (1, round(pixels**0.5), round(pixels**0.5))) for pixels in sizes]
    runs += [("movie", (frames, 256, 256)) for frames in (1000, 10_000)] + [("whole", (16, 1024, 1024))]
    for kind, shape in (run for run in runs if args.only in (None, run[0])):
        write_noisy(source, shape, moves=kind == "movie")
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak, training, restoring = fresh.submit(restore, source, target, kind == "whole").result()
        size, network = source.stat().st_size / 1e9, "whole" if kind == "whole" else "stand-in"
        print(
            f"| {shape} | {size:.2f} GB | {network} | {peak:.2f} GB | {training:.0f} s | {restoring:.0f} s |",
            flush=True,
        )
        source.unlink()
        target.unlink()


if __name__ == "__main__":
    main()
