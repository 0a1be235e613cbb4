"""Which models can be exported, and the one noise model that goes with them."""

from numbers import Integral

from napari_esure.data.encodings import Encoding
from napari_esure.errors import InputError
from napari_esure.networks.model_header import Description
from napari_esure.noise.model import NoiseModel

EXPORTABLE = "Only a model of grey images with Gaussian, photon or Rician noise, trained on that noise, can be exported"


def fixed_noise(description: Description, channel: int | None) -> NoiseModel:
    """The noise that training saw in this channel, which may be left out if there is only one."""
    calibrations = description.calibrations
    if all(each.encoding != Encoding.name for each in calibrations):
        raise InputError(f"{EXPORTABLE}. This one is for {_kind(description, 0)} images; use 'apply'.")
    if description.settings.blind:
        raise InputError(
            f"{EXPORTABLE}. This one is blind, so it has no one noise to fix. "
            "Train it further on one of the noisy images (--start-from), and export that."
        )
    if channel is None and len(calibrations) == 1:
        channel = 0
    if not (isinstance(channel, Integral) and 0 <= channel < len(calibrations)):
        problem = "An export holds one channel's noise" if channel is None else f"The model has no channel {channel!r}"
        listed = "".join(f"\n  {number}: {each.noise[0]}" for number, each in enumerate(calibrations))
        raise InputError(f"{problem}. Choose with --channel:{listed}")
    if calibrations[channel].encoding != Encoding.name:
        raise InputError(f"{EXPORTABLE}. Channel {channel} is for {_kind(description, channel)} images; use 'apply'.")
    if not (noise := calibrations[channel].noise[0]).sigma:
        raise InputError(f"{EXPORTABLE}. Training found no noise in channel {channel}.")
    return noise


def _kind(description: Description, channel: int) -> str:
    calibration = description.calibrations[channel]
    return "speckled" if calibration.noise[0].traits.describes_intensity else calibration.encoding
