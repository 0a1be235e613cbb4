"""The commands and their options. Each imports its work only when it runs."""

import time
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from napari_esure.cli import options
from napari_esure.cli.console import answer, say, show
from napari_esure.cli.options import Input, Inputs, Json, Output, Overwrite, Pair, ReadingOptions, command
from napari_esure.cli.running import new_run, show_run
from napari_esure.settings import NoiseSettings, ReconstructionSettings, Settings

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
    files: options.TrainingOptions,
    save_model: Annotated[Path | None, Option(help="Keep the trained model in this file.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    result: options.ResultOptions,
    settings: Settings,
    recording: options.RecordingOptions,
) -> None:
    """Train on the input, then restore it."""
    run = new_run(inputs, reading, overwrite, recording, settings.after_merging(), result, files)
    show_run(run, run.denoise(result.output_paths(output), settings, save_model), as_json)


@app.command()
@command
def train(
    inputs: Inputs,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write, such as model.safetensors.")],
    *,
    files: options.TrainingOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    settings: Settings,
    recording: options.RecordingOptions,
) -> None:
    """Train a model on the input, and save it."""
    run = new_run(inputs, reading, overwrite, recording, NoiseSettings(), options.ResultOptions(), files)
    show_run(run, run.train(output, settings), as_json)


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
    recording: options.RecordingOptions,
) -> None:
    """Restore images with a saved model."""
    run = new_run(inputs, reading, overwrite, recording, settings, result)
    show_run(run, run.apply(model, result.output_paths(output), device, scheduler), as_json)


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

    show(export_with_progress(model, output, channel, overwrite))
    print(output)


@app.command(cls=options.WithLists)
@command
def reconstruct(
    inputs: Inputs,
    output: Output,
    *,
    kernels: options.KernelOptions,
    overwrite: Overwrite = False,
    as_json: Json = False,
    reading: ReadingOptions,
    settings: ReconstructionSettings,
) -> None:
    """Deconvolve, by the optics, a bead or a PSF; or fill in undersampled k-space."""
    from napari_esure.networks.devices import choose_device
    from napari_esure.workflows.reconstructing import ReconstructionRun

    start, device = time.perf_counter(), choose_device(settings.device).type
    run = ReconstructionRun(reading.reader(), settings, kernels.files)
    outputs = show(run.run(inputs, output, kernels.save_psf, overwrite))
    seconds, where = (
        time.perf_counter() - start,
        outputs[0] if len(outputs) == 1 else f"{len(outputs)} files in {output}",
    )
    fields = {"method": "gsure", "device": device, "steps": run.steps, "seconds": seconds, "estimated_rmse": None}
    fields |= {"iterations": [plan.iterations for plan in run.plans], "outputs": [*map(str, outputs)]}
    answer(as_json, fields, f"{where}: reconstructed (GSURE, {run.steps} steps; {seconds:.0f} s on {device})")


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
    recording: options.RecordingOptions,
) -> None:
    """Describe the noise."""
    from napari_esure.analysis.auxiliary import AuxiliaryInputs
    from napari_esure.analysis.estimate import measure_mad, measure_noise

    reader = reading.reader()
    paths = reader.expand([source])
    stack = reader.open(paths[0])
    if len(paths) > 1:
        say(f"Describing {paths[0].name}, the first of {len(paths)} files. --as-stack reads them as one.")
    second = reader.companion(pair, stack)
    recordings = recording.calibration().open_for(stack, recording.noise_region)
    auxiliary = AuxiliaryInputs(second, repeats and repeats.upper(), recordings)
    say(str(measure_mad(stack)))  # at once, since the full analysis has to load torch
    found = show(measure_noise(stack, settings, auxiliary))
    answer(as_json, found.as_json(), str(found))


@app.command()
@command
def info(source: Input, *, as_json: Json = False, reading: ReadingOptions) -> None:
    """Show what was read: axes, sizes and units. A folder is read as one stack."""
    stack = reading.reader().open(source)
    fields: dict[str, object] = {"axes": stack.axes, "shape": stack.shape, "dtype": stack.dtype.name}
    fields["scale"] = stack.scale
    fields |= {"units": stack.units, "channels": stack.channels, "axes_guessed": stack.guessed, "images": stack.images}
    steps = ", ".join(f"{axis} {size:.6g} {stack.units[axis]}" for axis, size in stack.scale.items())
    lines = [
        f"axes      {stack.axes}" + " (guessed; --axes overrides)" * stack.guessed,
        f"shape     {' × '.join(map(str, stack.shape))}",
        f"type      {stack.dtype}",
        f"scale     {steps or 'not calibrated'}",
    ]
    lines += [f"channels  {', '.join(stack.channels)}"] * bool(stack.channels)
    lines += [f"image     {image}" for image in stack.images]
    for remark in stack.remarks:
        say(f"Warning: {remark}")
    answer(as_json, fields, "\n".join(lines))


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
    output: Annotated[Path, Argument(help="The file to write, such as cells.tif.")], overwrite: Overwrite = False
) -> None:
    """Write a generated noisy image to try the other commands on."""
    from napari_esure.data.sample_images import cells
    from napari_esure.io.guard import Guard
    from napari_esure.io.writing import save_stack

    show(save_stack(Guard(overwrite=overwrite).claim(output), cells().noisy))
    print(output)
