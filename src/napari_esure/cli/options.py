"""The options that commands share. Those of a settings class are made from its fields."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from typer import Argument, Option
from typer.core import TyperCommand

from napari_esure.cli.console import debug_log, short_errors
from napari_esure.settings import OPTICS, NoiseSettings, members_of, option_name, words_of

if TYPE_CHECKING:
    from napari_esure.analysis.calibration import CalibrationImages
    from napari_esure.results.options import OutputOptions
    from napari_esure.workflows.outputs import OutputPaths
    from napari_esure.workflows.sources import ReadOptions

Input = Annotated[Path, Argument(metavar="INPUT", help="An image file.", show_default=False)]
Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Image files or folders.", show_default=False)]
Output = Annotated[Path, Option("--output", "-o", help="Its suffix chooses the format. A folder for several inputs.")]
Region = tuple[int, int, int, int]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing results. Inputs are never replaced.")]
Verbose = Annotated[bool, Option("--verbose", help="Show each decision of the analysis, such as why σ is what it is.")]
Pair = Annotated[Path | None, Option(help="A second exposure, or a folder of them; used for training.")]
PANELS = {"context": "Movies", "register": "Movies", "coils": "k-space", "offset": "Noise"}
PANELS |= {"iterations": "Solver", "regulariser": "Solver"}
PANELS |= dict.fromkeys([*OPTICS, "pixel_size", "z_step"], "Deconvolution")


def _in(panel: str, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **more)


@dataclass(frozen=True)
class ReadingOptions:
    axes: Annotated[
        str | None, _in("Input", "Override the axes, as in TZCYX. S is RGB(A), I is I and Q, and Q any other.")
    ] = None
    image: Annotated[str | None, _in("Input", "The name or number of an image, in a file with several.")] = None
    as_stack: Annotated[bool, _in("Input", "Read a folder of numbered files as one stack.", "--as-stack")] = False

    def reader(self) -> ReadOptions:
        from napari_esure.workflows.sources import ReadOptions

        return ReadOptions(**vars(self))


@dataclass(frozen=True)
class RecordingOptions:
    noise_from: Annotated[Path | None, _in("Noise", "A recording of the noise alone.")] = None
    noise_region: Annotated[
        Region | None, _in("Noise", "A region of the input that holds noise alone.", metavar="Y0 Y1 X0 X1")
    ] = None
    dark: Annotated[Path | None, _in("Noise", "Dark frames, for each pixel's offset and read noise.")] = None
    noise_map: Annotated[Path | None, _in("Noise", "σ for each pixel, or a g-factor map; by default measured.")] = None

    def calibration(self) -> CalibrationImages[Path]:
        """Return the paths of the calibration images."""
        from napari_esure.analysis.calibration import CalibrationImages

        return CalibrationImages(self.noise_from, self.dark, self.noise_map)


@dataclass(frozen=True)
class TrainingOptions:
    pair: Pair = None
    reference: Annotated[
        Path | None, Option(help="A clean image, only to report the true error beside the estimate.")
    ] = None
    start_from: Annotated[Path | None, Option(help="A model to train further.")] = None


@dataclass(frozen=True)
class KernelOptions:
    psf: Annotated[Path | None, _in("Deconvolution", "A point spread function, 2D or 3D, in place of the optics.")] = (
        None
    )
    bead: Annotated[Path | None, _in("Deconvolution", "An image of one bead, which is cleaned and centred.")] = None
    save_psf: Annotated[Path | None, _in("Deconvolution", "Write the PSF that is used.")] = None
    mask: Annotated[Path | None, _in("k-space", "Where the input, a centred orthonormal k-space, was sampled.")] = None

    @property
    def files(self) -> dict[str, Path]:
        return {name: path for name in ("psf", "bead", "mask") if (path := getattr(self, name))}


class WithLists(TyperCommand):
    """Lets an option that may be repeated take all the numbers that follow it, as in ``--wavelength 460 520``."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists, words, name = {name for each in self.params if each.multiple for name in each.opts}, list[str](), ""
        for word in (part for each in args for part in (each.split("=", 1) if each.split("=")[0] in lists else [each])):
            if not (name and re.fullmatch(r"-?\d[\d.,]*", word)):
                name = word if word in lists else ""
                words.append(word)
                continue
            for number in filter(None, word.split(",")):
                words += [number] if words[-1] == name else [name, number]
        return super().parse_args(ctx, words)


@dataclass(frozen=True)
class ResultOptions:
    dtype: Annotated[Literal["float32", "same"], _in("Output", "'same' rounds and clips to the input's type.")] = (
        "float32"
    )
    passes: Annotated[
        int | None, _in("Output", "Flips to average; by default 1, and 8 on small images.", min=1, max=8)
    ] = None
    strength: Annotated[
        float, _in("Output", "The restored image's share of the result; the rest is the input.", min=0, max=1)
    ] = 1.0
    report: Annotated[Path | None, _in("Output", "Write an HTML report.")] = None
    residual: Annotated[Path | None, _in("Output", "Write what was removed.")] = None
    error_map: Annotated[Path | None, _in("Output", "Write the local error.")] = None
    shifts: Annotated[Path | None, _in("Movies", "Write the motion that was measured, as CSV.")] = None

    def output_options(self) -> OutputOptions:
        """Return the options that shape the result."""
        from napari_esure.results.options import OutputOptions

        return OutputOptions(passes=self.passes, strength=self.strength, same_dtype=self.dtype == "same")

    def output_paths(self, result: Path) -> OutputPaths:
        """Return the path of the result, together with those of the extra files."""
        from napari_esure.workflows.outputs import OutputPaths  # which --help does without

        return OutputPaths(
            result, residual=self.residual, error_map=self.error_map, report=self.report, shifts=self.shifts
        )


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread each dataclass parameter into one option a field, add --verbose, and turn errors into exit statuses."""
    hints = get_type_hints(function, include_extras=True)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if is_dataclass(hint)}
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        std = _parameters(groups[name]) if name in groups else [parameter.replace(annotation=hints[name])]
        parameters += [each.replace(kind=each.KEYWORD_ONLY) for each in std]
    parameters.append(inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Verbose))

    @functools.wraps(function)
    def run(verbose: bool, **given: Any) -> None:
        with short_errors(), debug_log() if verbose else nullcontext():
            for name, group in groups.items():
                given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
            function(**given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameters(group: Any) -> list[inspect.Parameter]:
    hints, parameters = get_type_hints(group, include_extras=True), []
    for field in fields(group):
        annotation = hints[field.name]
        if field.metadata:
            annotation = _annotate_setting(field.name, annotation, field.metadata["help"])
        parameters.append(
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
        )
    return parameters


def _annotate_setting(name: str, hint: Any, help: str) -> Any:
    """Return the annotation from which Typer makes a setting's option."""
    panel = PANELS.get(name, "Noise" if hasattr(NoiseSettings, name) else "Training")
    option = functools.partial(_in, panel, help, option_name(name))
    if words := words_of(hint):
        return Annotated[str | None, option(parser=_parse_number_or_word, metavar="|".join(["FLOAT", *words]))]
    if ... in members_of(hint):
        return Annotated[list[float] | None, option()]
    return Annotated[hint, option()]


def _parse_number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.lower()  # the settings know which words there are
