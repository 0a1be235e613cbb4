"""The description of a model's training, and its translation to and from the JSON header of a model file.

Every key is spelt out here, or in the `saved_keys` of a class of noise model. So Python names may change, while the
keys of a released format never do. `model_file.py` writes and reads the file itself.
"""

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from napari_esure.data.encodings import ENCODINGS
from napari_esure.events import CurvePoint
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.serialisation import decode_noise_model, encode_noise_model
from napari_esure.settings import METHOD_NAMES, Settings

Header: TypeAlias = dict[str, Any]

# The weights from which training can start: each one's name in the file, and its wording for the user.
STARTS = {"shipped": "the shipped weights", "random": "random weights", "model": "the weights of an earlier model"}

# Each key in the file, and the field of `Settings` that it holds. The two are alike today. The table is there so that a
# field can be renamed without changing the file.
SETTING_KEYS = {
    "noise": "noise",
    "sigma": "sigma",
    "gain": "gain",
    "intercept": "intercept",
    "skew": "skew",
    "read_noise": "read_noise",
    "correlation": "correlation",
    "stripes": "stripes",
    "looks": "looks",
    "speckle_scale": "speckle_scale",
    "keep_outliers": "keep_outliers",
    "ignore": "ignore",
    "remove": "remove",  # since format 3
    "context": "context",
    "register": "register",
    "joint": "joint",  # since format 3
    "by_channel": "by_channel",
    "method": "method",
    "repeats": "repeats",
    "merge": "merge",
    "blind": "blind",
    "time": "time",
    "steps": "steps",
    "seed": "seed",
    "device": "device",
    "network": "network",
    "from_scratch": "from_scratch",
    "divergence": "divergence",
    "epsilon": "epsilon",
    "batch": "batch",
}


@dataclass(frozen=True)
class TrainingNoise:
    """The noise of one channel of the training data.

    Each tuple has a noise model for every component of the channel: one if grey, two if complex, three if RGB.

    Attributes
    ----------
    measured : tuple of NoiseModel
        The noise as it was measured in the data.
    noise : tuple of NoiseModel
        The noise that training used, which includes any values that the user set. It also fixes how the data are
        scaled for the network.
    encoding : str
        The name, in `ENCODINGS`, of the way in which a pixel's stored values became components, such as "grey".
    """

    measured: tuple[NoiseModel, ...]
    noise: tuple[NoiseModel, ...]
    encoding: str


@dataclass(frozen=True)
class Description:
    """How a model was trained, and on what noise.

    Attributes
    ----------
    settings : Settings
        The settings of the training run.
    calibrations : tuple of TrainingNoise
        The noise of each channel; these are not calibration images, such as dark frames. If there were several stacks,
        the channels are those of the stack with the median noise level.
    method : str
        The name of the training method, one of `METHOD_NAMES`.
    device : str
        The type of the device that trained it.
    start : str or None
        The weights that training began with, as a key of `STARTS`. It is None for format 1, which did not say.
    steps : int
        The number of training steps.
    seconds : float
        The time that they took.
    optimism : Optimism
        How much too low the estimated error reads on the training data.
    history : tuple of CurvePoint
        The training curve.
    """

    settings: Settings
    calibrations: tuple[TrainingNoise, ...]
    method: str
    device: str
    start: str | None = None
    steps: int = 0
    seconds: float = 0.0
    optimism: Optimism = NO_OPTIMISM
    history: tuple[CurvePoint, ...] = field(default=(), repr=False)


def encode_description(description: Description) -> Header:
    """Return the part of a model file's header that describes its training."""
    return {
        "settings": {key: getattr(description.settings, name) for key, name in SETTING_KEYS.items()},
        "calibrations": [_encode_noise(channel) for channel in description.calibrations],
        "method": description.method,
        "device": description.device,
        "start": description.start,
        "steps": description.steps,
        "seconds": description.seconds,
        "optimism": description.optimism,
        "history": [_encode_point(point) for point in description.history],
    }


def decode_description(header: Header) -> Description:
    """Return the description in a header of the current format.

    A damaged header raises ValueError, LookupError or TypeError.
    """
    if not header["calibrations"]:
        raise ValueError("it does not describe its noise")
    if header["method"] not in METHOD_NAMES or header["start"] not in (None, *STARTS):
        raise ValueError("unknown method")
    optimism = Optimism(*map(float, header["optimism"]))
    if not all(0 <= number < math.inf for number in (*optimism, header["steps"], header["seconds"])):
        raise ValueError("its figures are not finite")
    settings = {SETTING_KEYS[key]: value for key, value in dict(header["settings"]).items()}
    return Description(
        settings=Settings(**settings),
        calibrations=tuple(_decode_noise(channel, header["components"]) for channel in header["calibrations"]),
        method=header["method"],
        device=header["device"],
        start=header["start"],
        steps=header["steps"],
        seconds=header["seconds"],
        optimism=optimism,
        history=tuple(_decode_point(point) for point in header["history"]),
    )


def _encode_noise(channel: TrainingNoise) -> Header:
    return {
        "measured": [encode_noise_model(model) for model in channel.measured],
        "noise": [encode_noise_model(model) for model in channel.noise],
        "encoding": channel.encoding,
    }


def _decode_noise(saved: Header, components: int) -> TrainingNoise:
    counts = {len(saved["measured"]), len(saved["noise"]), ENCODINGS[saved["encoding"]].components}
    if counts != {components}:
        raise ValueError("its noise models do not match its components")
    return TrainingNoise(
        measured=tuple(decode_noise_model(model) for model in saved["measured"]),
        noise=tuple(decode_noise_model(model) for model in saved["noise"]),
        encoding=saved["encoding"],
    )


def _encode_point(point: CurvePoint) -> Header:
    return {
        "step": point.step,
        "seconds": point.seconds,
        "loss": point.loss,
        "estimated_rmse": point.estimated_rmse,
        "true_rmse": point.true_rmse,
    }


def _decode_point(saved: Header) -> CurvePoint:
    return CurvePoint(
        step=int(saved["step"]),
        seconds=float(saved["seconds"]),
        loss=float(saved["loss"]),
        estimated_rmse=_to_optional_float(saved["estimated_rmse"]),
        true_rmse=_to_optional_float(saved["true_rmse"]),
    )


def _to_optional_float(value: Any) -> float | None:
    return None if value is None else float(value)
