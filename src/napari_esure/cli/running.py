"""Showing a run that trains or restores, and its summary."""

from __future__ import annotations

import gc
import time
from pathlib import Path
from typing import TYPE_CHECKING

from napari_esure.cli.console import answer, say, show
from napari_esure.cli.options import ReadingOptions, RecordingOptions, ResultOptions, TrainingOptions
from napari_esure.events import Task
from napari_esure.garbage import no_garbage_collection
from napari_esure.settings import METHODS, NoiseSettings

if TYPE_CHECKING:
    from napari_esure.quality.error import ErrorEstimate
    from napari_esure.workflows.runs import Run, RunSummary


def new_run(
    inputs: list[Path],
    reading: ReadingOptions,
    overwrite: bool,
    recording: RecordingOptions,
    noise: NoiseSettings,
    result: ResultOptions,
    files: TrainingOptions | None = None,
) -> Run:
    with no_garbage_collection():  # importing torch sets off several, which find nothing
        from napari_esure.workflows.apply_options import ApplyOptions
        from napari_esure.workflows.runs import Run
    gc.freeze()  # nor would any later one

    how = ApplyOptions(
        noise=noise,
        calibration=recording.calibration(),
        noise_region=recording.noise_region,
        output=result.output_options(),
        as_in_training=files is not None,
    )
    return Run(inputs, reading.reader(), how, overwrite, **vars(files or TrainingOptions()))


def show_run(run: Run, work: Task[RunSummary], as_json: bool) -> None:
    start = time.perf_counter()
    try:
        summary = show(work)
    except KeyboardInterrupt:
        if path := run.rescue():
            say(f"The best model so far is saved as {path}")
        raise
    about, error, outputs = summary.denoiser.description, summary.error, summary.outputs
    device, seconds = summary.denoiser.device.type, time.perf_counter() - start
    fields = {"job": summary.job, "method": about.method, "device": device, "steps": about.steps, "seconds": seconds}
    fields |= {"training_seconds": about.seconds, "outputs": [*map(str, outputs)]}
    fields["estimated_psnr"] = error and error.psnr
    fields["estimated_rmse"], verdicts = _as_json(error), summary.outcome.verdicts if summary.outcome else []
    fields["channels"] = [
        {"name": each.name, "verdict": str(each), "noise": each.noise, "estimated_rmse": _as_json(each.error)}
        for each in verdicts
    ]
    where = outputs[0] if len(outputs) == 1 else f"{len(outputs)} files in {outputs[0].parent}"
    lines = [f"{where}: {summary.job} ({METHODS[about.method]}, {about.steps} steps; {seconds:.0f} s on {device})"]
    lines += [*map(str, verdicts), *[f"Estimated error: {error}"] * bool(error)]
    if summary.true_rmse is not None:
        fields["true_rmse"] = summary.true_rmse
        lines.append(f"True error: RMSE {summary.true_rmse:.3g}")
    answer(as_json, fields, "\n".join(lines))


def _as_json(error: ErrorEstimate | None) -> dict[str, float] | None:
    return None if error is None else {"value": error.value, "low": error.low, "high": error.high}
