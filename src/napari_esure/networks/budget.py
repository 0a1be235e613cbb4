"""When a training run ends."""

import math
from dataclasses import dataclass
from typing import Self

from napari_esure.settings import ReconstructionSettings, Settings


@dataclass(frozen=True)
class Budget:
    """Training ends after `steps` or `seconds`, whichever comes first. Either may be infinite."""

    steps: float
    seconds: float

    @classmethod
    def from_settings(cls, settings: Settings | ReconstructionSettings, default_steps: int) -> Self:
        """The clock counts only if the user gave a time, since the result then depends on the machine."""
        if settings.time is None:
            return cls(settings.steps or default_steps, math.inf)
        return cls(settings.steps or math.inf, settings.time)

    def fraction_used(self, steps: int, seconds: float) -> float:
        """Return how far the run has come, from 0 to 1."""
        return min(max(steps / self.steps, seconds / self.seconds), 1)
