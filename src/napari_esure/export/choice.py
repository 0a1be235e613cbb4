"""Decide whether a trained model can be exported, and choose the noise model that is built into the export.

napari-esure normally measures each image's noise, and tells the network. An exported model cannot do that, so it is
fixed to the noise that training measured in one channel. The model's description has a record for each channel, called
a calibration. It gives that noise and the channel's encoding: how its pixels are shown to the network, such as grey,
RGB or complex.
"""

from numbers import Integral

from napari_esure.data.encodings import Encoding
from napari_esure.errors import InputError
from napari_esure.networks.model_header import Description
from napari_esure.noise.model import NoiseModel

GREY_ENCODING = Encoding.name  # the base encoding leaves real values as they are, and no other can be exported
# The sentence with which each message that refuses an export begins.
EXPORT_RULE = (
    "Only a model of grey images with Gaussian, photon or Rician noise, trained on that noise, can be exported"
)


def choose_fixed_noise(description: Description, channel: int | None) -> NoiseModel:
    """Return the noise that training measured in a channel. `channel` may be None if the model has only one.

    Raises
    ------
    InputError
        If the model or that channel cannot be exported, or the channel is not clear.
    """
    calibrations = description.calibrations
    if all(calibration.encoding != GREY_ENCODING for calibration in calibrations):
        raise InputError(f"{EXPORT_RULE}. This one is for {_name_image_kind(description, 0)} images; use 'apply'.")
    if description.settings.blind:  # a blind model was trained on a range of noise levels
        raise InputError(
            f"{EXPORT_RULE}. This one is blind, so it has no one noise to fix. "
            "Train it further on one of the noisy images (--start-from), and export that."
        )

    if channel is None and len(calibrations) == 1:
        channel = 0
    if not (isinstance(channel, Integral) and 0 <= channel < len(calibrations)):
        problem = "An export holds one channel's noise" if channel is None else f"The model has no channel {channel!r}"
        listed = "".join(f"\n  {number}: {calibration.noise[0]}" for number, calibration in enumerate(calibrations))
        raise InputError(f"{problem}. Choose with --channel:{listed}")

    if calibrations[channel].encoding != GREY_ENCODING:
        kind = _name_image_kind(description, channel)
        raise InputError(f"{EXPORT_RULE}. Channel {channel} is for {kind} images; use 'apply'.")
    noise = calibrations[channel].noise[0]  # a grey channel has one component, and so one noise model
    if not noise.sigma:
        raise InputError(f"{EXPORT_RULE}. Training found no noise in channel {channel}.")
    return noise


def _name_image_kind(description: Description, channel: int) -> str:
    calibration = description.calibrations[channel]
    return "speckled" if calibration.noise[0].traits.describes_intensity else calibration.encoding
