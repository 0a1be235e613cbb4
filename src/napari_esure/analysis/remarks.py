"""Check a channel's finished analysis, and warn of uncertain results and of settings that do not suit the data.

Throughout, σ is the noise's standard deviation. The analysis holds two noise models: the one that was measured, and
the one that is used, in which the user's settings override the measured parameters.
"""

from collections.abc import Sequence

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.noise import list_families
from napari_esure.noise.estimation import overrides
from napari_esure.noise.model import NoiseModel, format_number

# Noise parameters beyond these ratios are refused. They can only be mistakes, and would overflow the network's float32.
MAX_RATIO_TO_SIGMA = 1e4  # the ratio of a given parameter to the σ that is used, and of the measured σ to a given one
MAX_RATIO_TO_RANGE = 100  # the ratio of a given parameter to the range of the data

LITTLE_NOISE_FRACTION = 0.06  # of the image's standard deviation; with a lower σ the user is told to expect little
SIGMA_TOLERANCE = 0.2  # the fraction by which a given σ may differ from the measured one without a warning


def find_model_mismatch(models: Sequence[NoiseModel], *, is_jpeg: bool) -> str | None:
    """Return why the noise model cannot be trusted to give the result's error, or None if it can."""
    if is_jpeg:
        return "it was compressed as a JPEG, which distorts the noise. Use the original if you can"
    # This is what σ would be if a fine grain that was taken for the specimen is noise. It is 0 without such grain.
    sigma = max(model.alternative_sigma for model in models)
    if sigma:
        grain = f"its fine grain is partly kept as the specimen's, but may be noise of up to σ = {format_number(sigma)}"
        return f"{grain}. A second exposure, --noise-from or --sigma would settle it"
    return None


def check_settings(analysis: ChannelAnalysis) -> None:
    """Refuse noise parameters that are orders of magnitude away from what the data show."""
    for found, used in zip(analysis.measured, analysis.noise, strict=True):
        if used == found or used.sigma == 0:
            continue
        # The scales are those parameters that are sizes in the data's units, such as σ.
        largest = max(used.list_scales())
        limit = min(MAX_RATIO_TO_SIGMA * used.sigma, MAX_RATIO_TO_RANGE * analysis.value_range)
        if used.sigma < found.sigma / MAX_RATIO_TO_SIGMA or largest > limit:
            raise InputError(
                f"{analysis.title}: the noise settings are out of all proportion to the data, which show {found}."
            )


def make_remarks(analysis: ChannelAnalysis, windows: list[Array]) -> Task[None]:
    """Yield the notices and warnings on a channel's noise, given the windows in which it was measured."""
    found = analysis.measured[0]
    used = analysis.noise[0]
    if used != found and used.sigma > 0 and not overrides.models_agree(used, found, SIGMA_TOLERANCE):
        yield Notice(f"{analysis.title}: the settings say {used}, but the data show {found}.", warning=True)
    if used.traits.has_typical_sigma and used.sigma < LITTLE_NOISE_FRACTION * analysis.std:
        yield Notice(f"{analysis.title}: there is little noise to remove, beside the contrast of the image.")
    if analysis.mismatch:
        yield Notice(f"{analysis.title}: {analysis.mismatch}.", warning=True)
    for family in list_families():
        for warning in family.recogniser.find_warnings(analysis.channel.encoding, windows, found):
            yield Notice(f"{analysis.title} {warning}.", warning=True)
