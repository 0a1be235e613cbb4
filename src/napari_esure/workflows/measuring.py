"""Measuring regions from files to a CSV file, for the `measure` command."""

from dataclasses import dataclass
from pathlib import Path

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.events import Task
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import Region
from napari_esure.io.reading import open_stack
from napari_esure.measurement.labels import LabelImage
from napari_esure.measurement.measuring import measure_regions
from napari_esure.measurement.saving import claim_csv, open_csv
from napari_esure.measurement.table import Tally
from napari_esure.settings import NoiseSettings
from napari_esure.workflows.sources import ReadOptions


@dataclass(frozen=True)
class MeasuringRun:
    """How a raw image is read, and what is known of its noise.

    Attributes
    ----------
    reader : ReadOptions
        How the raw image is read. From a result or labels with several images, the same one is taken.
    settings : NoiseSettings
        What the user says of the noise.
    calibration : CalibrationImages
        The files that describe the detector.
    noise_region : Region or None
        A part of the raw image that holds noise alone.
    """

    reader: ReadOptions
    settings: NoiseSettings
    calibration: CalibrationImages[Path]
    noise_region: Region | None = None

    def run(self, raw_path: Path, result_path: Path, labels_path: Path, path: Path, overwrite: bool) -> Task[Tally]:
        """Write the table to `path` as its rows are measured, and return their counts."""
        raw = self.reader.open(raw_path)
        result = self.reader.open_companion(result_path, raw, "result")
        assert result is not None
        labels = open_stack(labels_path)
        if labels.images:  # the file holds several images
            labels = open_stack(labels_path, image=self.reader.image)
        regions = LabelImage.fit_to(labels, raw)
        calibration = self.calibration.open_for(raw, self.noise_region)
        guard = Guard([*raw.inputs, *result.inputs, *labels.inputs, *calibration.inputs], overwrite)
        with open_csv(claim_csv(guard, path)) as store:
            return (yield from measure_regions(raw, result, regions, self.settings, calibration, store))
