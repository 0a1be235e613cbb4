"""Measuring every region, channel and time point of a stack. This is the public function `measure`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Unpack

from napari_esure.analysis.auxiliary import AuxiliaryInputs
from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task
from napari_esure.io.inputs import Image, announce_reading, as_stack
from napari_esure.keywords import NoiseKeywords
from napari_esure.measurement.following import choose_following
from napari_esure.measurement.labels import LabelImage
from napari_esure.measurement.meter import Meter
from napari_esure.measurement.pairing import as_result, check_order
from napari_esure.measurement.regions import Regions
from napari_esure.measurement.table import Table, Tally, join_tables
from napari_esure.measurement.traversal import Traversal
from napari_esure.notebook import run_with_bar
from napari_esure.settings import NoiseSettings

STAGE = "Measuring the regions"


def measure(
    raw: Image,
    result: Image,
    labels: Image,
    *,
    axes: str | None = None,
    noise_from: Image | None = None,
    dark: Image | None = None,
    noise_map: Image | None = None,
    progress: bool = True,
    **settings: Unpack[NoiseKeywords],
) -> Table:
    """Measure regions on the raw image, with standard errors, and say where the result disagrees.

    Denoising dims objects that are near the noise. So find them on the result, and take their intensity from here.

    Parameters
    ----------
    raw : array, Stack or path
        The image as it was recorded. It is only read in parts.
    result : array, Stack or path
        Its restoration. If that is registered, the regions follow the motion in the raw image.
    labels : array, Stack or path
        A whole number for each region, and 0 for the background. They have the raw image's Y and X, and any of its
        other axes. With Z, a region is a volume.
    axes : str, optional
        The axes of the raw image, such as ``"TYX"``. By default they come from the file, or are guessed from the shape.
    noise_from, dark, noise_map, progress
        As for `denoise`.
    **settings
        Fields of `NoiseSettings`. With ``register=True`` the regions follow the motion in both images.

    Returns
    -------
    table : dict of arrays
        A row for each region, channel and time point, ready for ``pandas.DataFrame(table)``. Among its columns are
        ``label``, ``channel``, ``t``, ``pixels``, ``raw_mean``, ``raw_standard_error``, ``restored_mean`` and
        ``disagrees``, which is true where the two means are more than three standard errors apart.

    Examples
    --------
    >>> import numpy as np
    >>> labels = np.zeros((96, 96), int)
    >>> labels[10:20, 10:20] = 1
    >>> noisy = np.random.default_rng(0).normal(100 + 5 * labels, 10)
    >>> table = measure(noisy, np.full(noisy.shape, 100.0), labels)
    >>> table["raw_standard_error"].round(1), table["disagrees"]
    (array([1.]), array([ True]))
    """

    def open_and_measure() -> Task[Table]:
        stack = as_stack(raw, axes)
        restored = as_result(result, stack)
        label_stack = _name_array(as_stack(labels), "the label image")
        if label_stack.images:
            raise InputError(f"{label_stack.name} holds several images. Open the labels with open_stack(image=...).")
        regions = LabelImage.fit_to(label_stack, stack)
        calibration = Calibration.open_for_stack(stack, noise_from, dark, noise_map)
        table, _ = yield from measure_into_memory(
            _name_array(stack, "the raw image"),
            _name_array(restored, "the result"),
            regions,
            NoiseSettings(**settings),
            calibration,
        )
        return table

    return run_with_bar(open_and_measure(), progress=progress)


def _name_array(stack: Stack, name: str) -> Stack:
    """Name a stack that has no name of its own, so that messages can tell the inputs apart."""
    return replace(stack, name=name) if stack.name == Stack.name else stack


def measure_into_memory(
    raw: Stack, result: Stack, regions: Regions, settings: NoiseSettings, calibration: Calibration
) -> Task[tuple[Table, Tally]]:
    """Return the whole table of `measure_regions`, and the counts of its rows."""
    parts: list[Table] = []
    tally = yield from measure_regions(raw, result, regions, settings, calibration, parts.append)
    return join_tables(parts), tally


def measure_regions(
    raw: Stack,
    result: Stack,
    regions: Regions,
    settings: NoiseSettings,
    calibration: Calibration,
    store: Callable[[Table], object],
) -> Task[Tally]:
    """Measure regions in a raw stack and in a `result` of the same shape, and return the counts of the rows.

    The rows of each time point and channel are passed to `store` as soon as they are known.
    """
    yield from announce_reading(raw)
    yield from check_order(raw, result)
    analyses = yield from analyse_stack(raw, settings, AuxiliaryInputs(calibration=calibration), joins_colours=False)
    for analysis in analyses:
        yield from _announce(analysis)
    following = yield from choose_following(analyses, result, regions.varying_axes, settings)
    meters = [Meter(analysis, result, following) for analysis in analyses]
    for meter in meters:
        yield Progress(STAGE, 0)
        meter.check_scene()

    traversal = Traversal(raw, regions, meters)
    if traversal.depth_axis is not None and raw.guessed:
        text = f"The axes of {raw.name} are guessed to be {raw.axes}, so each region is measured as one volume."
        yield Notice(f"{text} If it is a movie, give --axes with a T.", warning=True)
    tally = Tally()
    for fraction, rows in traversal.measure_planes():
        yield Progress(STAGE, fraction)
        if rows is not None:
            tally.add(rows)
            store(rows)
    if not tally.rows:
        raise InputError(f"There is no region in {regions.name}.")
    yield from tally.warn()
    return tally


def _announce(analysis: ChannelAnalysis) -> Task[None]:
    """Say what was found in a channel and what its means are of, and refuse one whose means would say nothing."""
    if not analysis.channel.encoding.is_real:
        raise InputError(
            f"{analysis.title} is complex, and the mean of a region would depend on its phase. "
            "Measure the magnitudes of both images, with --noise rician."
        )
    traits = analysis.noise[0].traits
    yield Notice(f"{analysis.title}: {'; '.join([str(analysis.noise[0]), *analysis.findings])}.")
    if analysis.mismatch:  # the analysis has said why
        text = "the noise is in doubt, so the standard errors may be far too small, and the flags false."
        yield Notice(f"{analysis.title}: {text}", warning=True)
    if not analysis.channel.encoding.is_linear:
        yield Notice(f"{analysis.title}: the means are of the intensity, and not of the stored values.", warning=True)
    if not traits.keeps_brightness:
        text = "the raw means hold the floor of the noise, which the result lacks. The comparison allows for that."
        yield Notice(f"{analysis.title}: {text}")
