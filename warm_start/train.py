"""Train the starting weights that the package ships, on generated images alone.

    python warm_start/train.py WORK_FOLDER

Run again with the same folder, it carries on from its last checkpoint.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import scenes
import torch
from examples import example
from safetensors.torch import save_file

from napari_esure.networks.model import Model, Neighbours
from napari_esure.networks.optimiser import Optimiser
from napari_esure.noise.tensors import BatchNoise

SEED = 0
TASKS = {"plane": 0.5, "stack": 0.2, "colour": 0.14, "complex": 0.08, "speckle": 0.08}
BATCHES = [(8, 56), (8, 56), (6, 64), (3, 96)]  # patches, and their side


def bank(folder: Path, name: str, count: int) -> np.ndarray:
    path = folder / f"{name}.npy"
    if not path.exists():
        make = getattr(scenes, name)
        made = [make(np.random.default_rng([SEED, i])).clip(0, 30).astype(np.float16) for i in range(count)]
        np.save(path, made)
    return np.load(path)


def loss_at(step: int, models: dict[int, Model], pictures: np.ndarray, volumes: np.ndarray) -> torch.Tensor:
    rng = np.random.default_rng([SEED, 1, step])
    task = rng.choice(list(TASKS), p=list(TASKS.values()))
    count, size = BATCHES[rng.integers(len(BATCHES))]
    noisy, clean, described = zip(*(example(rng, task, pictures, volumes, size) for _ in range(count)), strict=True)
    y, x = (torch.tensor(np.array(part), dtype=torch.float32) for part in (noisy, clean))
    noise, neighbours = BatchNoise.of(described), None
    if task == "stack":
        before, after = rng.choice([0, 1, 2, 3], (2, count, 1), p=[0.08, 0.06, 0.06, 0.8])
        offsets = np.array([-3, -2, -1, 1, 2, 3])
        present = torch.tensor((offsets >= -before) & (offsets <= after))
        y, x, neighbours = y[:, :1], x[:, :1], Neighbours(y[:, 1:, None], present)
    restored = models[y.shape[1]].restore(y, noise, neighbours, 0)
    # Dividing by the output's own spread leaves the conditional mean as the best answer,
    # which keeps brightness. The outer terms stop rare, huge errors from ruling a step.
    error = (restored - x) / noise.spread(restored.detach())
    squared = torch.nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none", delta=6)
    return (2 * squared.mean((1, 2, 3)) + 0.003).pow(0.35).mean()


def export(models: dict[int, Model], path: Path) -> None:
    weights = models[1].body.state_dict(prefix="body.")
    for components, model in models.items():
        weights |= model.ends.state_dict(prefix=f"{components}.ends.")
    save_file({name: weight.half().contiguous() for name, weight in weights.items()}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--rate", type=float, default=0.012)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    pictures, volumes = bank(args.folder, "picture", 900), bank(args.folder, "volume", 700)
    torch.manual_seed(SEED)
    torch.set_flush_denormal(True)
    models = {components: Model("unet", components) for components in (1, 2, 3)}
    models[2].body = models[3].body = models[1].body
    optimiser = Optimiser(models[1].body, [model.ends for model in models.values()], decay=0.03)
    checkpoint, first = args.folder / "checkpoint.pt", 0
    if checkpoint.exists():
        first, weights, optimiser.momenta, optimiser.moments, optimiser.counts = torch.load(checkpoint)
        for components, model in models.items():
            model.load_state_dict(weights[components])
    losses, start = [], time.perf_counter()
    for step in range(first + 1, args.steps + 1):
        loss = loss_at(step, models, pictures, volumes)
        optimiser.step(loss, args.rate * min(step / 100, 1.01 - step / args.steps))
        losses.append(loss.item())
        if step % 250 == 0:
            print(f"step {step}  loss {np.mean(losses[-250:]):.4f}  {time.perf_counter() - start:.0f} s", flush=True)
            weights = {components: model.state_dict() for components, model in models.items()}
            torch.save((step, weights, optimiser.momenta, optimiser.moments, optimiser.counts), checkpoint)
            export(models, args.folder / "warm_start.safetensors")


if __name__ == "__main__":
    main()
