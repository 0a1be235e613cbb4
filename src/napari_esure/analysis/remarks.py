"""What the user should hear of a channel's analysis: doubts, and settings that do not suit the data."""

from collections.abc import Sequence

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.noise import families
from napari_esure.noise.estimation import overrides
from napari_esure.noise.model import NoiseModel, format_number

# A given figure is a slip if it is so far out, and would overflow the network's float32.
MAX_OVER_SIGMA = 1e4  # times the σ that is used; or a given σ is that many times too small
MAX_OVER_RANGE = 100  # times the range of the data
LITTLE_NOISE = 0.06  # of the image's standard deviation
SIGMA_TOLERANCE = 0.2  # the fraction by which a given σ may be off without a remark


def find_model_mismatch(models: Sequence[NoiseModel], *, is_jpeg: bool) -> str | None:
    """Return why the noise model cannot be trusted to give the result's error, if it cannot."""
    if is_jpeg:
        return "it was compressed as a JPEG, which distorts the noise. Use the original if you can"
    if rival := max(model.alternative_sigma for model in models):
        grain = f"its fine grain is partly kept as the specimen's, but may be noise of up to σ = {format_number(rival)}"
        return f"{grain}. A second exposure, --noise-from or --sigma would settle it"
    return None


def check_settings(analysis: ChannelAnalysis) -> None:
    """Refuse noise figures of another order than the data's."""
    for found, used in zip(analysis.measured, analysis.noise, strict=True):
        if used == found or used.sigma == 0:
            continue
        largest = max(used.list_scales())
        limit = min(MAX_OVER_SIGMA * used.sigma, MAX_OVER_RANGE * analysis.peak)
        if used.sigma < found.sigma / MAX_OVER_SIGMA or largest > limit:
            raise InputError(
                f"{analysis.title}: the noise settings are out of all proportion to the data, which show {found}."
            )


def make_remarks(analysis: ChannelAnalysis, windows: list[Array]) -> Task[None]:
    found = analysis.measured[0]
    used = analysis.noise[0]
    if used != found and used.sigma > 0 and not overrides.agree(used, found, SIGMA_TOLERANCE):
        yield Notice(f"{analysis.title}: the settings say {used}, but the data show {found}.", True)
    if used.traits.has_typical_sigma and used.sigma < LITTLE_NOISE * analysis.std:
        yield Notice(f"{analysis.title}: there is little noise to remove, so denoising changes little.")
    if analysis.mismatch:
        yield Notice(f"{analysis.title}: {analysis.mismatch}.", True)
    for each in families():
        for doubt in each.recogniser.find_warnings(analysis.channel.encoding, windows, found):
            yield Notice(f"{analysis.title} {doubt}.", True)
