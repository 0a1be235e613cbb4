"""Write the generated images that the manual's guides are tried on."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from napari_esure.data import sample_images
from napari_esure.data.optics import Optics, with_optics
from napari_esure.data.sample_images import SampleImage
from napari_esure.events import Task
from napari_esure.io.guard import Guard
from napari_esure.io.writing import save_stack

# The widefield stack: an oil objective that looks into a cell.
WIDEFIELD_OPTICS = Optics.from_metadata(mode="WideField", medium="oil", na=1.3, wavelength=520)
WIDEFIELD_SHAPE = (24, 96, 96)
WIDEFIELD_STEPS = (0.3, 0.11, 0.11)  # µm, along Z, Y and X
CELL_INDEX = 1.38
CELL_DEPTH = 8  # µm under the coverslip


def make_widefield() -> SampleImage:
    """Generate a widefield stack with spherical aberration, whose metadata hold its optics."""
    # These import torch, which the other samples do without.
    from napari_esure.reconstruction.deconvolution.aberration import Aberration
    from napari_esure.reconstruction.deconvolution.diffraction import compute_psf

    psf = compute_psf(WIDEFIELD_OPTICS, WIDEFIELD_STEPS, WIDEFIELD_SHAPE, Aberration(CELL_INDEX, CELL_DEPTH))
    noisy, clean = sample_images.make_blurred_stack(psf, WIDEFIELD_SHAPE)
    calibrated = replace(noisy, scale=dict(zip("ZYX", WIDEFIELD_STEPS, strict=True)))
    return SampleImage(with_optics(calibrated, [WIDEFIELD_OPTICS]), clean)


MAKERS: dict[str, Callable[[], SampleImage]] = {
    "cells": sample_images.make_cells,
    "calcium": sample_images.make_calcium_movie,
    "spectral": sample_images.make_spectral,
    "widefield": make_widefield,
    "mri": sample_images.make_mri,
}


def write_sample(kind: str, path: Path, overwrite: bool) -> Task[None]:
    """Write the sample of a kind in `MAKERS` to a file, or else the kind "fields" into a folder."""
    guard = Guard(overwrite=overwrite)
    if kind != "fields":
        yield from save_stack(guard.claim(path), MAKERS[kind]().noisy)
        return
    path.mkdir(exist_ok=True)
    for field in sample_images.make_fields():
        yield from save_stack(guard.claim(path / f"{field.noisy.name}.tif"), field.noisy)
