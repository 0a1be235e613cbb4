"""Rebuild the imperfect-ground-truth table and the epsilon sweep of the eSURE paper.

    python benchmarks/paper.py DATA [--schedule short|paper] [--train train400] [--test bsd68 set12]

DATA holds a folder of clean training images and folders of test images, grey or colour, on 0-255.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from skimage.io import imread

import napari_esure as ne

SCHEDULES = {
    "short": {"network": "unet", "steps": 600, "batch": 4, "blind": (20, 55)},
    # 50 epochs of 1600 batches, each with as many pixels as the paper's 128 patches of 50 x 50.
    "paper": {"network": "dncnn", "steps": 80_000, "batch": 78, "blind": (0, 55), "divergence": "finite-difference"},
}
METHODS = {"sure": "SURE", "n2n": "Noise2Noise", "esure": "eSURE"}
EPSILONS = (1e-3, 2.5e-3, 4e-3, 5e-3, 6e-3)  # the paper's, for images on [0, 1] and sigma 25


def pictures(folder):
    return [imread(path).astype(np.float32) for path in sorted(folder.glob("*.png"))]


def noisy(images, sigma, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(image, sigma).astype(np.float32) for image in images]


def psnr(denoiser, images, sigma):
    restored = (denoiser.apply(image, sigma=sigma, passes=1) for image in noisy(images, sigma, seed=1))
    return np.mean([10 * np.log10(255**2 / np.mean((a - b) ** 2)) for a, b in zip(restored, images, strict=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--schedule", choices=SCHEDULES, default="short")
    parser.add_argument("--train", default="train400")
    parser.add_argument("--test", nargs="+", default=["bsd68", "set12"])
    parser.add_argument("--targets", nargs="*", type=float, default=[0, 1, 5, 10, 20], help="0 is supervised")
    parser.add_argument("--inputs", nargs="+", type=float, default=[25, 50])
    parser.add_argument("--epsilons", nargs="*", type=float, default=EPSILONS)
    parser.add_argument("--time", type=float, help="train each for this many seconds, at the first input sigma alone")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ne.DenoisingWarning)  # photographs have some noise of their own
    clean, tests = pictures(args.data / args.train), {name: pictures(args.data / name) for name in args.test}
    schedule = SCHEDULES[args.schedule]
    if args.time:
        schedule |= {"steps": None, "time": args.time, "blind": (args.inputs[0],) * 2}

    def row(label, target, columns, **settings):
        denoiser = ne.train(noisy(clean, target, seed=0), sigma=target, from_scratch=True, **schedule | settings)
        scores = " | ".join(f"{name} σ={sigma:g}: {psnr(denoiser, tests[name], sigma):.2f}" for name, sigma in columns)
        about = denoiser.description
        print(f"| {label} | target σ={target:g} | {scores} | {about.steps} steps, {about.seconds:.0f} s |", flush=True)

    columns = [(name, sigma) for name in tests for sigma in args.inputs]
    for target in args.targets:
        for method, label in METHODS.items() if target else [("n2n", "Supervised")]:
            row(label, target, columns, method=method)
    for epsilon in args.epsilons:
        settings = {"divergence": "finite-difference", "epsilon": epsilon * 255 / 25, "blind": (25, 25)}
        row(f"eSURE, ε={epsilon:g}", 10, [(args.test[-1], 25)], method="esure", **settings)


if __name__ == "__main__":
    main()
