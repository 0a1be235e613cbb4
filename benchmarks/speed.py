"""Time and PSNR beside Anscombe + BM3D and CAREamics Noise2Void, as whole processes on the same cores.

    pip install bm3d careamics        # for this benchmark only; bm3d is for non-commercial use
    python benchmarks/speed.py NOISY REFERENCE [NOISY REFERENCE ...] [--noise2void N]

The images are 8-bit planes. Noise2Void takes minutes, and can be limited to the first N of them.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from skimage.io import imread

PEERS = Path(__file__).with_name("peers.py")
PRODUCT = [sys.executable, "-m", "napari_esure"]


def timed(*command):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return time.perf_counter() - start


def throughput():
    """Multiply-adds a second: in a plain loop over one convolution, in training, and in prediction."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    import napari_esure as ne
    from napari_esure.events import finish
    from napari_esure.samples import cells

    def rate(work, repeats):
        with FlopCounterMode(display=False) as counter:
            work()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (
            counter.get_flop_counts()["Global"][torch.ops.aten.convolution]
            / 2
            * repeats
            / (time.perf_counter() - start)
        )

    convolution = torch.nn.Conv2d(48, 48, 3, padding=1).to(memory_format=torch.channels_last).requires_grad_(False)
    features = torch.randn(1, 48, 128, 128).to(memory_format=torch.channels_last)
    plain, image = rate(lambda: convolution(features), 300), cells(512).noisy
    denoiser = ne.train(image, steps=60, device="cpu")
    restoration = finish(denoiser.prepare(image, passes=1))
    start = time.perf_counter()
    predicting = rate(lambda: finish(restoration.to_array()), 20)
    per_pixel = predicting * (time.perf_counter() - start) / 21 / 512**2
    training = 60 * 3 * 8 * 64**2 * per_pixel / denoiser.description.seconds  # 4 patches, twice; 3 passes each
    print(f"plain loop {plain / 1e9:.0f} GMAC/s; training {training / plain:.0%}, prediction {predicting / plain:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--noise2void", type=int, default=99)
    parser.add_argument("--quick", type=float, default=3.0, help="seconds of training in the run that races BM3D")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, result, model = (Path(scratch, name) for name in ("in.npy", "out.npy", "model.safetensors"))
        ours, peers = (
            [*PRODUCT, "denoise", source, "-o", result, "--overwrite"],
            [args.peer_python, PEERS, source, result],
        )
        for number, (noisy_path, reference_path) in enumerate(zip(args.images[::2], args.images[1::2], strict=True)):
            noisy, reference = imread(noisy_path), imread(reference_path).astype(float)
            reference = np.polyval(
                np.polyfit(reference.ravel(), noisy.ravel(), 1), reference
            )  # exposures differ in gain
            np.save(source, noisy)
            runs = {
                "default": [*ours, "--save-model", model],
                "quick": [*ours, "--time", args.quick, "--passes", 2],
                "BM3D": peers,
            }
            runs |= {"Noise2Void": [*peers, 100]} if number < args.noise2void else {}
            for name, command in runs.items():
                seconds = timed(*command)
                psnr = 10 * np.log10(255**2 / np.mean((np.load(result) - reference) ** 2))
                print(f"{noisy_path.stem:22}{name:11}{psnr:6.2f} dB {seconds:6.1f} s", flush=True)
                if name == "BM3D":
                    bm3d_rate = noisy.size / seconds
        rng = np.random.default_rng(0)
        np.save(source, np.stack([rng.poisson(reference.clip(0) / 8).astype(np.uint16) for _ in range(160)]))
        seconds = timed(*PRODUCT, "apply", model, source, "-o", result, "--overwrite", "--axes", "TYX")
        rate = 160 * noisy.size / seconds
        print(f"apply to 160 planes: {rate / 1e6:.2f} Mpx/s, {rate / bm3d_rate:.0f} times BM3D")
    throughput()


if __name__ == "__main__":
    main()
