"""The optional inputs that help the analysis besides the image itself: further exposures and calibration images."""

from dataclasses import dataclass, field

from napari_esure.analysis.calibration import Calibration
from napari_esure.data.stack import Stack


@dataclass(frozen=True)
class AuxiliaryInputs:
    """What a user may supply besides the image. At most one of `pair` and `repeats` may be given.

    Attributes
    ----------
    pair
        A second exposure of the same scene.
    repeats
        The name of an axis along which the image holds repeated exposures. Planes along this axis are never shown to
        the network as context for one another.
    calibration
        Images that describe the detector.
    for_training
        Whether a model is to be trained. Repeats that cannot be used are then an error; otherwise they are ignored.
    """

    pair: Stack | None = None
    repeats: str | None = None
    calibration: Calibration = field(default_factory=Calibration)
    for_training: bool = True


NO_AUXILIARY_INPUTS = AuxiliaryInputs()
