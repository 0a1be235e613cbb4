"""Peak memory and time against file size, for many planes and for one huge plane.

    python benchmarks/memory.py SCRATCH_FOLDER [--gigabytes 2.1]

Each file is trained on for a few steps, and restored by a network without hidden layers, so that the
time is that of reading, tiling and writing. The smallest file goes through the whole network too.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import napari_esure as ne
from napari_esure.data.lazy import LazyArray
from napari_esure.data.samples import cells


def write_noisy(path, shape):
    scene, rng = cells().clean, np.random.default_rng(0)

    def read(key):
        y, x = (np.arange(side)[part] % len(scene) for side, part in zip(shape[1:], key[1:], strict=True))
        return scene[np.ix_(y, x)] + 5 * rng.standard_normal((len(y), len(x)), np.float32)

    ne.write_stack(path, ne.Stack(LazyArray(shape, np.dtype(np.float32), read), "TYX"))


def restore(source, target, hidden_layers):
    import torch

    start, stack = time.perf_counter(), ne.open_stack(source)
    denoiser = ne.train(stack, steps=3)
    trained = time.perf_counter()
    if not hidden_layers:
        denoiser.model.body = torch.nn.Identity()
    ne.write_stack(target, denoiser.apply_lazily(stack, passes=1))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, trained - start, time.perf_counter() - trained


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2.1)
    args = parser.parse_args()
    source, target = args.folder / "noisy.tif", args.folder / "restored.tif"
    large = args.gigabytes * 1e9 / 4
    runs = [((round(pixels / 2**20), 1024, 1024), False) for pixels in (large / 10, large)]
    runs += [((1, round(pixels**0.5), round(pixels**0.5)), False) for pixels in (large / 10, large)]
    for shape, hidden_layers in [*runs, ((16, 1024, 1024), True)]:
        write_noisy(source, shape)
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak, training, restoring = fresh.submit(restore, source, target, hidden_layers).result()
        size, network = source.stat().st_size / 1e9, "whole" if hidden_layers else "tiny"
        print(
            f"| {shape} | {size:.2f} GB | {network} | {peak:.2f} GB | {training:.0f} s | {restoring:.0f} s |",
            flush=True,
        )
        source.unlink()
        target.unlink()


if __name__ == "__main__":
    main()
