"""Run the commands under "Try it" in each guide, and draw the guide's picture from what they write.

    xvfb-run -a -s '-screen 0 1600x1000x24' python docs/pictures.py           # all pictures, with the screenshots
    python docs/pictures.py FOLDER                                             # only the guides', into another folder

It fails if a command does, or if a result is not clearly nearer to the truth than its input.
"""

import csv
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import napari_esure as ne
from napari_esure.data import sample_images
from napari_esure.workflows.samples import WIDEFIELD_STEPS, make_widefield

DOCS = Path(__file__).parent
PANEL_SIDE = 3.2  # inches
DOTS_PER_INCH = 100
CONTRAST_QUANTILES = (0.001, 0.999)
MAX_ERROR_RATIO = 0.8  # of a result's error to its input's
RAW_COLOUR = "#e69f00"
RESTORED_COLOUR = "#0072b2"


def run_guide(name, folder):
    """Run the first block of commands under a guide's heading "Try it"."""
    text = (DOCS / f"{name}.md").read_text(encoding="utf-8")
    block = re.search(r"## Try it\s+```sh\n(.*?)```", text, re.DOTALL)[1]
    for line in block.splitlines():
        print(line, flush=True)
        subprocess.run(shlex.split(line), cwd=folder, check=True)


def read(path):
    return np.squeeze(ne.open_stack(path).data[:]).astype(float)


def check_improved(noisy, restored, clean):
    ratio = np.std(restored - clean) / np.std(noisy - clean)
    if not ratio < MAX_ERROR_RATIO:
        raise SystemExit(f"The result has {ratio:.2f} times the error of its input.")


def make_panels(count):
    _, panels = plt.subplots(1, count, figsize=(count * PANEL_SIDE, PANEL_SIDE + 0.3), layout="constrained")
    return panels


def show(panel, image, title, like=None, aspect=1):
    """Show an image with the contrast that suits `like`, or else itself."""
    low, high = np.quantile(image if like is None else like, CONTRAST_QUANTILES)
    panel.imshow(image, cmap="gray", vmin=low, vmax=high, aspect=aspect, interpolation="nearest")
    panel.set_title(title)
    panel.set_axis_off()


def show_pair(panels, noisy, restored):
    show(panels[0], noisy, "Raw", like=restored)
    show(panels[1], restored, "Denoised")


def plot_curves(panel, x, noisy, restored, title, x_label):
    panel.plot(x, noisy, color=RAW_COLOUR, linewidth=0.8, label="raw")
    panel.plot(x, restored, color=RESTORED_COLOUR, label="denoised")
    panel.set(title=title, xlabel=x_label, ylabel="photons")
    panel.legend()


def draw_image(folder):
    noisy = read(folder / "cells.tif")
    restored = read(folder / "cells_denoised.tif")
    check_improved(noisy, restored, sample_images.make_cells().clean)
    corner = np.s_[:256, :256]
    show_pair(make_panels(2), noisy[corner], restored[corner])


def draw_movie(folder):
    noisy = read(folder / "calcium.tif")
    restored = read(folder / "calcium_denoised.tif")
    check_improved(noisy, restored, sample_images.make_calcium_movie().clean)
    activity = restored.std(axis=0)
    y, x = np.unravel_index(activity.argmax(), activity.shape)
    frame = restored[:, y, x].argmax()
    panels = make_panels(3)
    show_pair(panels, noisy[frame], restored[frame])
    plot_curves(panels[2], range(len(noisy)), noisy[:, y, x], restored[:, y, x], "One pixel", "frame")


def draw_batch(folder):
    with (folder / "denoised/summary.csv").open(encoding="utf-8-sig", newline="") as file:
        flags = {row["file"]: row["flags"] for row in csv.DictReader(file)}
    fields = sample_images.make_fields()
    usual = read(folder / "denoised/field_1.tif")
    check_improved(fields[0].noisy.data, usual, fields[0].clean)
    _, panels = plt.subplots(2, 3, figsize=(2.4 * PANEL_SIDE, 1.8 * PANEL_SIDE), layout="constrained")
    for panel, name in zip(panels.ravel(), sorted(flags), strict=True):
        restored = read(folder / "denoised" / name)
        title = "\n".join(filter(None, (name, flags[name])))
        show(panel, restored, title, like=restored if "saturated" in flags[name] else usual)


def draw_channels(folder):
    noisy = read(folder / "spectral.tif")
    restored = read(folder / "spectral_denoised.tif")
    check_improved(noisy, restored, sample_images.make_spectral().clean)
    wavelengths = np.linspace(*sample_images.SPECTRAL_RANGE, len(noisy))
    band = np.abs(wavelengths - sample_images.RARE_DYE_PEAK).argmin()
    y, x = np.unravel_index(restored[band].argmax(), restored[band].shape)
    panels = make_panels(3)
    show_pair(panels, noisy[band], restored[band])
    plot_curves(panels[2], wavelengths, noisy[:, y, x], restored[:, y, x], "One pixel of a rare dye", "wavelength (nm)")


def draw_deconvolution(folder):
    noisy = read(folder / "widefield.tif")
    sharp = read(folder / "sharp.tif")
    check_improved(noisy, sharp, make_widefield().clean)
    depth, height, _ = noisy.shape
    z_step, _, pixel_size = WIDEFIELD_STEPS
    aspect = z_step / pixel_size
    ratios = (height, depth * aspect)
    size = (2 * PANEL_SIDE, PANEL_SIDE * sum(ratios) / height + 0.6)
    _, panels = plt.subplots(2, 2, figsize=size, height_ratios=ratios, layout="constrained")
    for (above, side), volume, title in zip(panels.T, (noisy, sharp), ("Raw", "Deconvolved"), strict=True):
        show(above, volume[depth // 2], f"{title}, XY")
        show(side, volume[:, height // 2], f"{title}, XZ", aspect=aspect)


def draw_rf(folder):
    noisy = read(folder / "head.nii.gz")
    restored = read(folder / "head_denoised.nii.gz")
    check_improved(noisy, restored, sample_images.make_mri().clean)
    show_pair(make_panels(2), noisy, restored)


# For each guide, the name of its picture and the function that draws it.
GUIDES = {
    "image": ("image", draw_image),
    "movies": ("movie", draw_movie),
    "batch": ("batch", draw_batch),
    "channels": ("channels", draw_channels),
    "deconvolution": ("deconvolution", draw_deconvolution),
    "rf": ("rf", draw_rf),
}


def draw_guides(target):
    target.mkdir(exist_ok=True)
    for guide, (picture, draw) in GUIDES.items():
        with tempfile.TemporaryDirectory() as folder:
            run_guide(guide, folder)
            draw(Path(folder))
        plt.savefig(target / f"{picture}.png", dpi=DOTS_PER_INCH)
        plt.close()


if __name__ == "__main__":
    plt.switch_backend("agg")
    if sys.argv[1:]:
        draw_guides(Path(sys.argv[1]))
    else:
        draw_guides(DOCS / "images")
        subprocess.run([sys.executable, DOCS / "screenshots.py"], check=True)
