"""Training and prediction as shares of what the device does in a plain loop over one convolution.

python benchmarks/throughput.py [DEVICE]
"""

import sys
import time
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import napari_esure as ne
from napari_esure.data.sample_images import make_cells
from napari_esure.events import run_task
from napari_esure.networks.devices import choose_device


def multiply_adds(work):
    """Of convolutions only. This run also warms the work up."""
    with FlopCounterMode(display=False) as counter:
        work()
    return sum(count for name, count in counter.get_flop_counts()["Global"].items() if "conv" in str(name)) / 2


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def plain_loop(device):
    layout = {"device": device, "memory_format": torch.channels_last}
    convolution = torch.nn.Conv2d(48, 48, 3, padding=1).to(**layout).requires_grad_(False)
    features = torch.randn(1 if device.type == "cpu" else 64, 48, 128, 128).to(**layout)

    def loop():
        for _ in range(500):
            output = convolution(features)
        output.sum().item()  # waits for the device

    return multiply_adds(loop) / min(seconds(loop) for _ in range(3))


class Unchanged(torch.nn.Module):
    """In place of the model, so that only reading, converting and writing take time."""

    def __init__(self, device):
        super().__init__()
        self.network, self.place = "unet", torch.nn.Parameter(torch.empty(0, device=device))

    def forward(self, y, *_):
        return y


def main(name="auto"):
    device = choose_device(name)
    plain, (noisy, clean) = plain_loop(device), make_cells(512)
    print(f"plain loop on {device}: {plain / 1e9:.0f} GMAC/s")

    training = multiply_adds(lambda: ne.train(noisy, device=name, progress=False))
    start, denoiser = time.perf_counter(), ne.train(noisy, device=name, progress=False)
    taken = time.perf_counter() - start
    print(f"training on one frame: {taken:.1f} s, {training / taken / plain:.0%} of the plain loop")

    plane = np.random.default_rng(0).poisson(np.tile(clean, (4, 4))).astype(np.uint16)
    stack = ne.Stack(np.stack([plane] * (4 if device.type == "cpu" else 64)), "QYX")
    restoration, pixels = run_task(denoiser.prepare(stack, passes=1)), stack.data.size / 1e6
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that there are no workers, since only this thread's work is counted
    predicting = multiply_adds(lambda: restoration.result().data[0]) * len(stack.data)
    torch.set_num_threads(threads)
    taken = seconds(lambda: run_task(restoration.compute()))
    print(f"prediction: {pixels / taken:.2f} Mpx/s, {predicting / taken / plain:.0%} of the plain loop")
    unchanged = replace(restoration, model=Unchanged(device))
    result = np.empty(stack.shape, np.float32)
    print(f"without the model: {pixels / seconds(lambda: run_task(unchanged.write(result))):.0f} Mpx/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
