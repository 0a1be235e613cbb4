"""What a user may have besides the image."""

from dataclasses import dataclass, field

from napari_esure.analysis.calibration import Calibration
from napari_esure.data.stack import Stack


@dataclass(frozen=True)
class AuxiliaryInputs:
    """A second exposure or an axis of repeats, and calibration images. Repeats never serve as neighbours."""

    pair: Stack | None = None
    repeats: str | None = None
    calibration: Calibration = field(default_factory=Calibration)
    for_training: bool = True


NO_AUXILIARY_INPUTS = AuxiliaryInputs()
