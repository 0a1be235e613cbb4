"""Measuring regions from files to a CSV file, for the `measure` command."""

from dataclasses import dataclass
from pathlib import Path

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Task
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import Region
from napari_esure.io.reading import open_stack
from napari_esure.measurement.labels import LabelImage
from napari_esure.measurement.measuring import measure_regions
from napari_esure.measurement.pairing import as_result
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
        How the raw image is read. From a result with several images, the same one is taken.
    settings : NoiseSettings
        What the user says of the noise.
    calibration : CalibrationImages
        The files that describe the detector.
    noise_region : Region or None
        A part of the raw image that holds noise alone.
    labels_image : str or None
        Which image holds the labels, if their file has several.
    """

    reader: ReadOptions
    settings: NoiseSettings
    calibration: CalibrationImages[Path]
    noise_region: Region | None = None
    labels_image: str | None = None

    def run(self, raw_path: Path, result_path: Path, labels_path: Path, path: Path, overwrite: bool) -> Task[Tally]:
        """Write the table to `path` as its rows are measured, and return their counts."""
        raw = self.reader.open(raw_path)
        result = open_stack(result_path)
        if result.images:  # the file holds several images
            result = open_stack(result_path, image=self.reader.image)
        result = as_result(result, raw)
        labels = self._open_labels(labels_path)
        regions = LabelImage.fit_to(labels, raw)
        calibration = self.calibration.open_for(raw, self.noise_region)
        guard = Guard([*raw.inputs, *result.inputs, *labels.inputs, *calibration.inputs], overwrite)
        with open_csv(claim_csv(guard, path)) as store:
            return (yield from measure_regions(raw, result, regions, self.settings, calibration, store))

    def _open_labels(self, path: Path) -> Stack:
        """Open the labels. A file of several images often holds the raw one first, so none is taken unasked."""
        labels = open_stack(path, image=self.labels_image)
        if labels.images:
            raise InputError(f"{path} holds several images. Choose with --labels-image: {'; '.join(labels.images)}.")
        return labels
