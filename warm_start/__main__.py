"""Train the package's starting weights on generated images: on a CUDA device, or briefly on the processor."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from napari_esure.networks.model import SHIPPED_FOR_PLANES
from warm_start.on_gpu import train_on_gpu
from warm_start.on_processor import train_on_processor
from warm_start.recipe import PLANES_FILE, STACKS_FILE, prepare_folder


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m warm_start", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the weights")
    parser.add_argument(
        "--start",
        type=Path,
        default=SHIPPED_FOR_PLANES.parent,
        metavar="FOLDER",
        help="where the denoisers' weights to start from are (default: the shipped ones)",
    )
    parser.add_argument(
        "--cpu-steps",
        type=int,
        metavar="N",
        help="try the recipe on the processor, with N small steps for each network in each run",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="of the scenes, the noise and the estimator's first weights"
    )
    options = parser.parse_args(arguments)

    if options.folder.exists():
        parser.error(f"{options.folder} exists already; name a new folder")
    for name in (PLANES_FILE, STACKS_FILE):
        if not (options.start / name).is_file():
            parser.error(f"{options.start} has no {name} to start from")
    if options.cpu_steps is None and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --cpu-steps 5 tries the recipe on the processor")
    if options.cpu_steps is not None and options.cpu_steps < 1:
        parser.error(f"--cpu-steps must be at least 1, not {options.cpu_steps}")

    prepare_folder(options.folder, options.start)
    if options.cpu_steps is None:
        train_on_gpu(options.folder, options.seed)
    else:
        train_on_processor(options.folder, options.cpu_steps, options.seed)


if __name__ == "__main__":
    main()
