"""What `reconstruct` does."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from napari_esure.cli.console import show
from napari_esure.cli.options import ReadingOptions
from napari_esure.io import writing
from napari_esure.io.guard import Guard
from napari_esure.io.reading import open_stack
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.settings import ReconstructionSettings


def run_reconstruction(
    source: Path,
    output: Path,
    psf: Path | None,
    mask: Path | None,
    overwrite: bool,
    reading: ReadingOptions,
    settings: ReconstructionSettings,
) -> tuple[dict[str, Any], str]:
    start, stack = time.perf_counter(), open_stack(source, axes=reading.axes, image=reading.image)
    job = Reconstruction(stack, settings, psf, mask)
    claimed = Guard(job.stack.inputs, overwrite).claim(output)
    show(job.prepare())
    with writing.created(claimed, job.stack, job.dtype, job.record) as target:
        show(job.write(target))
    seconds = time.perf_counter() - start
    fields = {
        "method": "gsure",
        "device": job.device.type,
        "steps": job.steps,
        "seconds": seconds,
        "estimated_rmse": None,
    }
    return fields, f"{output}: reconstructed (GSURE, {job.steps} steps; {seconds:.0f} s on {job.device.type})"
