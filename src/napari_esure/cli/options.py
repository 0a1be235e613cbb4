"""Declare the arguments and options that several commands share, with their help texts.

Related options are grouped in a dataclass, which a command takes as one parameter; `decorator.py` turns each field into
an option. The options for the library's settings are made from `settings.py` in the same way. A group's methods convert
it to the library's own types, and import them only then, so that --help stays quick.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from napari_esure.analysis.calibration import CalibrationImages
    from napari_esure.results.options import OutputOptions
    from napari_esure.workflows.outputs import OutputPaths
    from napari_esure.workflows.sources import ReadOptions

Input = Annotated[Path, Argument(metavar="INPUT", help="An image file.", show_default=False)]
Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Image files or folders.", show_default=False)]
Output = Annotated[Path, Option("--output", "-o", help="Its suffix chooses the format. A folder for several inputs.")]
Region = tuple[int, int, int, int]  # the start and stop of its rows, and then of its columns
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing results. Inputs are never replaced.")]
Verbose = Annotated[bool, Option("--verbose", help="Show each decision of the analysis, such as why σ is what it is.")]
Pair = Annotated[Path | None, Option(help="A second exposure, or a folder of them; used for training.")]

MAX_PASSES = 8  # results can be averaged over flips and transpositions of the image, of which there are eight


def make_option(panel: str, help: str, *names: str, **keywords: Any) -> Any:
    """Return a Typer option that --help lists under the heading `panel`."""
    return Option(*names, help=help, rich_help_panel=panel, **keywords)


@dataclass(frozen=True)
class ReadingOptions:
    """The options that say how to read the input files."""

    axes: Annotated[
        str | None, make_option("Input", "Override the axes, as in TZCYX. S is RGB(A), I is I and Q, and Q any other.")
    ] = None
    image: Annotated[
        str | None, make_option("Input", "An image's name or number; or 'all' positions, as in a folder.")
    ] = None
    as_stack: Annotated[bool, make_option("Input", "Read a folder of numbered files as one stack.", "--as-stack")] = (
        False
    )
    recursive: Annotated[bool, make_option("Input", "Take subfolders too, and mirror them.", "--recursive")] = False

    def to_reader(self) -> ReadOptions:
        """Return these options as the library's `ReadOptions`, whose methods open the files."""
        from napari_esure.workflows.sources import ReadOptions

        return ReadOptions(**vars(self))


@dataclass(frozen=True)
class CalibrationOptions:
    """The options that give other images of the noise, or a part of the input that shows only noise."""

    noise_from: Annotated[Path | None, make_option("Noise", "A recording of the noise alone.")] = None
    noise_region: Annotated[
        Region | None, make_option("Noise", "A region of the input that holds noise alone.", metavar="Y0 Y1 X0 X1")
    ] = None
    dark: Annotated[Path | None, make_option("Noise", "Dark frames, for each pixel's offset and read noise.")] = None
    noise_map: Annotated[
        Path | None, make_option("Noise", "σ for each pixel, or a g-factor map; by default measured.")
    ] = None

    def to_calibration_images(self) -> CalibrationImages[Path]:
        """Return the paths of the calibration images."""
        from napari_esure.analysis.calibration import CalibrationImages

        return CalibrationImages(self.noise_from, self.dark, self.noise_map)


@dataclass(frozen=True)
class TrainingOptions:
    """The files besides the input that only training reads."""

    pair: Pair = None
    reference: Annotated[
        Path | None, Option(help="A clean image, only to report the true error beside the estimate.")
    ] = None
    start_from: Annotated[Path | None, Option(help="A model to train further.")] = None


@dataclass(frozen=True)
class OperatorOptions:
    """The files that say how the input was blurred or undersampled, and any further files to write."""

    psf: Annotated[
        Path | None, make_option("Deconvolution", "A point spread function, 2D or 3D, in place of the optics.")
    ] = None
    bead: Annotated[
        Path | None, make_option("Deconvolution", "An image of one bead, which is cleaned and centred.")
    ] = None
    save_psf: Annotated[Path | None, make_option("Deconvolution", "Write the PSF that is used.")] = None
    residual: Annotated[
        Path | None, make_option("Deconvolution", "Write the input less the result, blurred again.")
    ] = None
    report: Annotated[Path | None, make_option("Deconvolution", "Write one HTML page about the run.")] = None
    mask: Annotated[
        Path | None, make_option("k-space", "Where the input, a centred orthonormal k-space, was sampled.")
    ] = None

    @property
    def files(self) -> dict[str, Path]:
        """Whichever of the PSF, the bead and the mask were given, by the names of their options."""
        paths = {"psf": self.psf, "bead": self.bead, "mask": self.mask}
        return {name: path for name, path in paths.items() if path is not None}

    @property
    def extra_outputs(self) -> dict[str, Path]:
        """Whichever further files are to be written, by the names of their options."""
        paths = {"save_psf": self.save_psf, "residual": self.residual, "report": self.report}
        return {name: path for name, path in paths.items() if path is not None}


@dataclass(frozen=True)
class ResultOptions:
    """The options that shape the denoised image, and that ask for other files beside it."""

    dtype: Annotated[
        Literal["float32", "same"], make_option("Output", "'same' rounds and clips to the input's type.")
    ] = "float32"
    passes: Annotated[
        int | None,
        make_option("Output", "Flips to average; by default 1, and 8 on small images.", min=1, max=MAX_PASSES),
    ] = None
    strength: Annotated[
        float, make_option("Output", "The restored image's share of the result; the rest is the input.", min=0, max=1)
    ] = 1.0
    report: Annotated[Path | None, make_option("Output", "Write an HTML report.")] = None
    residual: Annotated[Path | None, make_option("Output", "Write what was removed.")] = None
    error_map: Annotated[Path | None, make_option("Output", "Write the local error.")] = None
    shifts: Annotated[Path | None, make_option("Movies", "Write the motion that was measured, as CSV.")] = None

    def to_output_options(self) -> OutputOptions:
        """Return the options that shape the result."""
        from napari_esure.results.options import OutputOptions

        return OutputOptions(passes=self.passes, strength=self.strength, same_dtype=self.dtype == "same")

    def to_output_paths(self, result: Path) -> OutputPaths:
        """Return the path of the result, together with those of the extra files."""
        from napari_esure.workflows.outputs import OutputPaths

        return OutputPaths(
            result, residual=self.residual, error_map=self.error_map, report=self.report, shifts=self.shifts
        )
