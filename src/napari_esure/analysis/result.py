"""Everything that is learnt about a channel before training: its noise, neighbours and partner."""

from dataclasses import dataclass, field

import numpy as np

from napari_esure.analysis.exposures import SecondExposure
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, as_float32, convert_like
from napari_esure.data.channel import Channel
from napari_esure.data.context import Context, Neighbourhood
from napari_esure.data.motion import Motion
from napari_esure.data.stack import Box
from napari_esure.events import Notice, Task
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel


@dataclass(frozen=True)
class ChannelAnalysis:
    """`measured` comes from the data alone, and `noise` is what is used; each has a model a component."""

    channel: Channel
    measured: tuple[NoiseModel, ...]
    noise: tuple[NoiseModel, ...]
    std: float = 0.0
    peak: float = 0.0
    context: Context = field(default_factory=Context)
    second_exposure: SecondExposure | None = None
    noise_map: NoiseMap | None = None
    faults: tuple[str, ...] = ()  # of the detector, and what is done about each
    keeps_outliers: bool = False
    phase: float | None = 0.0  # as `Encoding.fixed_phase` gives it
    mismatch: str | None = None  # why no model fits this noise
    motion: Motion | None = None
    is_registered: bool = False  # whether the result is delivered without that motion

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.channel.stack.name, self.channel.name)))

    def __str__(self) -> str:
        text = f"{self.title}: {self.noise[0]}"
        text += "".join(f"; {finding}" for finding in self.findings)
        if isinstance(context := self.context, Neighbourhood):
            text += f"; neighbouring planes along {self.context_axis} help, up to {context.reach} planes away"
        if self.second_exposure is not None:
            text += (
                "; the exposures are independent"
                if self.second_exposure.is_independent
                else "; the exposures share noise"
            )
        return f"{text}."

    @property
    def findings(self) -> list[str]:
        """Besides the noise model."""
        found = [*self.faults]
        found += [str(each) for each in (self.noise_map, self.motion) if each is not None]
        if self.second_exposure is not None and self.second_exposure.shift.any():
            found.append(
                "a second exposure that is shifted by {:.1f} pixels in Y and {:.1f} in X".format(
                    *self.second_exposure.shift
                )
            )
        return [*dict.fromkeys(found)]

    def announce(self) -> Task[None]:
        if self.findings:
            yield Notice(f"{self.title}: {'; '.join(self.findings)}.")

    @property
    def is_noisy(self) -> bool:
        return all(model.sigma > 0 for model in self.noise)

    @property
    def context_axis(self) -> str | None:
        return None if self.context.axis is None else self.channel.grid_axes[self.context.axis]

    @property
    def is_spectrum_uncertain(self) -> bool:
        """Whether the noise's low frequencies were estimated under the specimen, from real-valued planes alone."""
        has_differences = self.context.axis is not None or self.second_exposure is not None
        return self.noise[0].uncertainty > 0 and not has_differences and self.channel.encoding.has_offset

    @property
    def has_error(self) -> bool:
        """Whether the error of a result can be estimated."""
        return self.is_noisy and self.noise[0].traits.sure_holds and self.mismatch is None

    @property
    def correction_error(self) -> float:
        """The mean square that the corrections add to a result's error, unseen by SURE."""
        return sum(each.error for each in self.channel.corrections) / self.channel.encoding.components

    @property
    def units(self) -> Array:
        return np.array([model.unit for model in self.noise])[:, None, None]

    @property
    def _origins(self) -> Array:
        return np.array([model.origin for model in self.noise])[:, None, None]

    def sigmas(self, box: Box) -> Array:
        """σ at the mean brightness, for each component and pixel."""
        scale = np.ones([part.stop - part.start for part in box]) if self.noise_map is None else self.noise_map.at(box)
        return np.array([model.sigma for model in self.noise])[:, None, None] * scale

    def to_standard(self, planes: AnyArray) -> AnyArray:
        """Return planes of (..., component, y, x) in standard units, as float32."""
        return self.change_to_standard(planes - convert_like(self._origins, planes))

    def change_to_standard(self, change: AnyArray) -> AnyArray:
        """Return a difference between planes in standard units, as float32."""
        return as_float32(
            self.channel.encoding.rotate_phase(change, -(self.phase or 0.0)) / convert_like(self.units, change)
        )

    def from_standard(self, planes: AnyArray) -> AnyArray:
        """Return planes in the data's units. A tensor keeps its precision, and a NumPy array gets float64."""
        return self.change_from_standard(planes) + convert_like(self._origins, planes)

    def change_from_standard(self, change: AnyArray) -> AnyArray:
        """Return a difference between planes in the data's units."""
        return self.channel.encoding.rotate_phase(change * convert_like(self.units, change), self.phase or 0.0)
