"""Set up and show the commands that train or restore: denoise, train and apply.

The library's `Run` does their work, from input files to output files. This module makes one from the command's options,
shows its progress, and prints its summary as text or as JSON.
"""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_esure.cli.console import print_once, print_result, show_task
from napari_esure.cli.options import CalibrationOptions, ReadingOptions, ResultOptions, TrainingOptions
from napari_esure.events import Task
from napari_esure.garbage import no_garbage_collection
from napari_esure.settings import METHOD_NAMES, NoiseSettings

if TYPE_CHECKING:
    from napari_esure.quality.error import ErrorEstimate
    from napari_esure.workflows.runs import Run, RunSummary
    from napari_esure.workflows.summary.table import BatchSummary


def make_run(
    inputs: list[Path],
    *,
    reading: ReadingOptions,
    calibration: CalibrationOptions,
    noise: NoiseSettings,
    result: ResultOptions,
    training: TrainingOptions | None = None,
    overwrite: bool,
) -> Run:
    """Return a run over the input files with a command's options. `training` is None if the command does not train."""
    # Importing torch would set off several garbage collections, which find nothing. `gc.freeze` then exempts torch's
    # objects from later collections.
    with no_garbage_collection():
        from napari_esure.workflows.apply_options import ApplyOptions
        from napari_esure.workflows.runs import Run
    gc.freeze()

    apply_options = ApplyOptions(
        noise=noise,
        calibration=calibration.to_calibration_images(),
        noise_region=calibration.noise_region,
        output=result.to_output_options(),
        as_in_training=training is not None,
    )
    training_files = vars(training or TrainingOptions())  # `pair`, `reference` and `start_from`
    return Run(inputs, reading.to_reader(), apply_options, overwrite, **training_files)


def show_run(run: Run, task: Task[RunSummary], *, as_json: bool) -> None:
    """Carry out one of a run's jobs with a progress bar, and print its summary. Ctrl-C saves the best model so far."""
    start = time.perf_counter()
    try:
        summary = show_task(task)
    except KeyboardInterrupt:
        if path := run.rescue():
            print_once(f"The best model so far is saved as {path}")
        raise
    seconds = time.perf_counter() - start
    print_result(_summarise_as_json(summary, seconds), _summarise_as_text(summary, seconds), as_json=as_json)


def name_outputs(outputs: Sequence[Path], folder: Path) -> str:
    """Return the path of a single output, or say how many were written to the folder."""
    return str(outputs[0]) if len(outputs) == 1 else f"{len(outputs)} files in {folder}"


def _summarise_as_text(summary: RunSummary, seconds: float) -> str:
    description = summary.denoiser.description
    outputs = name_outputs(summary.outputs, Path(os.path.commonpath(summary.outputs)))
    training = f"{METHOD_NAMES[description.method]}, {description.steps} steps"
    lines = [f"{outputs}: {summary.job} ({training}; {seconds:.0f} s on {summary.denoiser.device.type})"]
    if summary.outcome:
        lines += [str(verdict) for verdict in summary.outcome.verdicts]
    if summary.error:
        lines.append(f"Estimated error: {summary.error}")
    if summary.true_rmse is not None:
        lines.append(f"True error: RMSE {summary.true_rmse:.3g}")
    if summary.table is not None:
        lines.append(str(summary.table))
    return "\n".join(lines)


def _summarise_as_json(summary: RunSummary, seconds: float) -> dict[str, Any]:
    description = summary.denoiser.description
    verdicts = summary.outcome.verdicts if summary.outcome else []  # one for each channel that was restored
    fields = {
        "job": summary.job,
        "method": description.method,
        "device": summary.denoiser.device.type,
        "steps": description.steps,
        "seconds": seconds,
        "training_seconds": description.seconds,
        "outputs": [str(path) for path in summary.outputs],
        "estimated_psnr": summary.error.psnr if summary.error else None,
        "estimated_rmse": _error_as_json(summary.error),
        "channels": [
            {
                "name": verdict.name,
                "verdict": str(verdict),
                "noise": verdict.noise,
                "estimated_rmse": _error_as_json(verdict.error),
                "reliable_above": verdict.reliable_above,
            }
            for verdict in verdicts
        ],
    }
    if summary.true_rmse is not None:
        fields["true_rmse"] = summary.true_rmse
    if summary.table is not None:
        fields |= table_as_json(summary.table)
    return fields


def table_as_json(table: BatchSummary) -> dict[str, Any]:
    """Return the fields that a batch adds to a command's JSON: its doubtful images, and the files of its summary."""
    return {
        "doubtful": [{"file": name, "flags": concerns} for name, concerns in table.list_doubtful().items()],
        "summary": None if table.csv is None else {"csv": str(table.csv), "html": str(table.html)},
    }


def _error_as_json(error: ErrorEstimate | None) -> dict[str, float] | None:
    return None if error is None else {"value": error.value, "low": error.low, "high": error.high}
