"""What a user may have besides the image."""

from dataclasses import dataclass, field

from napari_esure.analysis.recordings import Recordings
from napari_esure.data.stack import Stack


@dataclass(frozen=True)
class Auxiliary:
    """A second exposure or an axis of repeats, and calibration images. Repeats never serve as neighbours."""

    pair: Stack | None = None
    repeats: str | None = None
    recordings: Recordings = field(default_factory=Recordings)
    for_training: bool = True


NO_AUXILIARY = Auxiliary()
