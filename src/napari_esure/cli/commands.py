"""Define the commands of the `napari-esure` script. Each passes its options to the library, and prints what comes back.

A command's docstring is its text in --help. A parameter whose type is a dataclass stands for a group of options, which
the `command` decorator expands. Each command imports the library only when it runs, so that the script starts quickly.
"""

import time
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from napari_esure.cli import options
from napari_esure.cli.console import print_once, print_result, show_task
from napari_esure.cli.decorator import NumberListCommand, command
from napari_esure.cli.options import Input, Inputs, Json, Output, Overwrite, Pair, ReadingOptions
from napari_esure.cli.running import make_run, name_outputs, show_run, table_as_json
from napari_esure.settings import NoiseSettings, ReconstructionSettings, Settings
from napari_esure.workflows.head_start import give_head_start

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"napari-esure {version('napari-esure')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Denoise microscopy and RF images without clean ground truth."""


@app.command()
@command
def denoise(
    inputs: Inputs,
    output: Output,
    *,
    training: options.TrainingOptions,
    save_model: Annotated[Path | None, Option(help="Keep the trained model in this file.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    result: options.ResultOptions,
    settings: Settings,
    calibration: options.CalibrationOptions,
) -> None:
    """Train on the input, then restore it."""
    run = make_run(
        inputs,
        reading=reading,
        calibration=calibration,
        noise=settings.after_merging(),  # noise values given for one exposure do not hold for merged ones
        result=result,
        training=training,
        overwrite=overwrite,
    )
    show_run(run, run.denoise(result.to_output_paths(output), settings, save_model), as_json=as_json)


@app.command()
@command
def train(
    inputs: Inputs,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write, such as model.safetensors.")],
    *,
    training: options.TrainingOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    settings: Settings,
    calibration: options.CalibrationOptions,
) -> None:
    """Train a model on the input, and save it."""
    run = make_run(
        inputs,
        reading=reading,
        calibration=calibration,
        noise=NoiseSettings(),
        result=options.ResultOptions(),
        training=training,
        overwrite=overwrite,
    )
    show_run(run, run.train(output, settings), as_json=as_json)


@app.command()
@command
def apply(
    model: Annotated[Path, Argument(help="A file from 'train' or --save-model.", show_default=False)],
    inputs: Inputs,
    output: Output,
    *,
    device: Annotated[str, Option(help="auto, cpu, mps, cuda, or cuda:N.")] = "auto",
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over this Dask cluster.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    result: options.ResultOptions,
    settings: NoiseSettings,
    calibration: options.CalibrationOptions,
) -> None:
    """Restore images with a saved model."""
    with give_head_start(inputs):
        run = make_run(
            inputs, reading=reading, calibration=calibration, noise=settings, result=result, overwrite=overwrite
        )
        show_run(run, run.apply(model, result.to_output_paths(output), device, scheduler), as_json=as_json)


@app.command()
@command
def export(
    model: Annotated[Path, Argument(help="A model of grey images, from 'train' or --save-model.", show_default=False)],
    output: Annotated[Path, Option("--output", "-o", help="FILE.onnx, or FILE.zip for a bioimage.io package.")],
    *,
    channel: Annotated[int | None, Option(help="Whose noise is fixed, from 0, if the model has several.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model for ONNX Runtime, deepImageJ, QuPath or ilastik."""
    from napari_esure.export.exporting import export_with_progress

    show_task(export_with_progress(model, output, channel, overwrite))
    print(output)


@app.command(cls=NumberListCommand)
@command
def reconstruct(
    inputs: Inputs,
    output: Output,
    *,
    operator: options.OperatorOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    settings: ReconstructionSettings,
) -> None:
    """Deconvolve, by the optics, a bead or a PSF; or fill in undersampled k-space."""
    from napari_esure.networks.devices import choose_device
    from napari_esure.workflows.reconstructing import ReconstructionRun

    start = time.perf_counter()
    device = choose_device(settings.device).type
    run = ReconstructionRun(reading.to_reader(), settings, operator.files)
    outputs = show_task(run.run(inputs, output, operator.extra_outputs, overwrite))
    seconds = time.perf_counter() - start

    fields = {
        "method": "gsure",  # generalised Stein's unbiased risk estimate, the loss for blurred or undersampled data
        "device": device,
        "steps": run.steps,
        "seconds": seconds,
        "estimated_rmse": None,
        "iterations": [plan.iterations for plan in run.plans],
        "outputs": [str(path) for path in outputs],
    }
    text = f"{name_outputs(outputs, output)}: reconstructed (GSURE, {run.steps} steps; {seconds:.0f} s on {device})"
    if run.table is not None:
        fields |= table_as_json(run.table)
        text += f"\n{run.table}"
    print_result(fields, text, as_json=as_json)


@app.command()
@command
def estimate(
    source: Input,
    *,
    pair: Pair = None,
    repeats: Annotated[str | None, Option(help="An axis of repeated exposures.")] = None,
    as_json: Json = False,
    reading: ReadingOptions,
    settings: NoiseSettings,
    calibration: options.CalibrationOptions,
) -> None:
    """Describe the noise."""
    from napari_esure.analysis.auxiliary import AuxiliaryInputs
    from napari_esure.analysis.estimate import measure_mad, measure_noise

    reader = reading.to_reader()
    paths = reader.expand([source])
    stack = reader.open(paths[0])
    if len(paths) > 1:
        print_once(f"Describing {paths[0].name}, the first of {len(paths)} files. --as-stack reads them as one.")
    second_exposure = reader.open_companion(pair, stack)
    calibration_images = calibration.to_calibration_images().open_for(stack, calibration.noise_region)
    repeats_axis = None if repeats is None else repeats.upper()
    auxiliary = AuxiliaryInputs(second_exposure, repeats_axis, calibration_images)
    # A rough estimate, by the median absolute deviation, is shown at once, since the full analysis has to load torch.
    print_once(str(measure_mad(stack)))
    measured = show_task(measure_noise(stack, settings, auxiliary))
    print_result(measured.as_json(), str(measured), as_json=as_json)


@app.command()
@command
def measure(
    raw: Annotated[Path, Argument(metavar="RAW", help="The image as it was recorded.", show_default=False)],
    result: Annotated[Path, Argument(metavar="RESULT", help="Its restoration.", show_default=False)],
    labels: Annotated[Path, Option(help="An image with a number for each region, and 0 for the background.")],
    output: Annotated[Path, Option("--output", "-o", help="The table to write, such as cells.csv.")],
    *,
    labels_image: Annotated[str | None, Option(help="The labels' name or number, in a file of several images.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    settings: NoiseSettings,
    calibration: options.CalibrationOptions,
) -> None:
    """Measure regions on the raw image, with standard errors, and flag where the result disagrees.

    The regions follow a movie's motion if the result is registered, or if --register is given.
    """
    from napari_esure.workflows.measuring import MeasuringRun

    images = calibration.to_calibration_images()
    run = MeasuringRun(reading.to_reader(), settings, images, calibration.noise_region, labels_image)
    tally = show_task(run.run(raw, result, labels, output, overwrite))
    fields = {"outputs": [str(output)], **tally.as_json()}
    print_result(fields, f"{output}: {tally}", as_json=as_json)


@app.command()
@command
def info(source: Input, *, as_json: Json = False, reading: ReadingOptions) -> None:
    """Show what was read: axes, sizes and units. A folder is read as one stack."""
    stack = reading.to_reader().open(source)
    spectral_axis = stack.spectral_axis
    fields = {
        "axes": stack.axes,
        "shape": stack.shape,
        "dtype": stack.dtype.name,
        "scale": stack.scale,
        "units": stack.units,
        "channels": stack.channels,
        "axes_guessed": stack.guessed,
        "spectral_axis": spectral_axis._asdict() if spectral_axis else None,
        "images": stack.images,
    }
    axes_note = " (guessed; --axes overrides)" if stack.guessed else ""
    steps = ", ".join(f"{axis} {size:.6g} {stack.units[axis]}" for axis, size in stack.scale.items())
    lines = [
        f"axes      {stack.axes}{axes_note}",
        f"shape     {' × '.join(map(str, stack.shape))}",
        f"type      {stack.dtype}",
        f"scale     {steps or 'not calibrated'}",
    ]
    if spectral_axis:
        position, kind = spectral_axis
        lines.append(f"spectral  {stack.axes[position]} is {kind} ({stack.shape[position]} planes)")
    if stack.channels:
        lines.append(f"channels  {', '.join(stack.channels)}")
    lines += [f"image     {image}" for image in stack.images]
    for remark in stack.remarks:
        print_once(f"Warning: {remark}")
    print_result(fields, "\n".join(lines), as_json=as_json)


@app.command()
@command
def gui(
    inputs: Annotated[list[Path] | None, Argument(metavar="[INPUT]...", help="Images to open; else a sample.")] = None,
) -> None:
    """Open napari with the widgets."""
    from napari_esure.plugin.launcher import launch

    launch(inputs or [])


@app.command()
@command
def sample(
    output: Annotated[Path, Argument(help="The file to write, such as cells.tif; or for fields, a folder.")],
    kind: Annotated[
        Literal["cells", "calcium", "fields", "spectral", "widefield", "mri"],
        Option(help="A plane, a movie, six files, 32 channels, a stack to deconvolve, or a magnitude MR image."),
    ] = "cells",
    overwrite: Overwrite = False,
) -> None:
    """Write a generated noisy image to try the other commands on."""
    from napari_esure.workflows.samples import write_sample

    show_task(write_sample(kind, output, overwrite))
    print(output)
