"""The result of analysing one channel, which training, restoring and the error estimate all work from.

It also converts planes to and from standard units, in which the network works. They are ``(value - origin) / unit``,
where the noise model gives both numbers. For additive noise the unit is the noise's standard deviation σ.

A component is one of the real values that the network is given for a pixel, such as a colour or an imaginary part. The
origin is the value that becomes 0, which for additive noise is the data's typical brightness.
"""

from collections.abc import Sequence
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
    """Everything that is learnt about a channel before training.

    Attributes
    ----------
    channel
        The channel, with the corrections of its detector's faults.
    measured
        A noise model for each component, from the data alone.
    noise
        The models that are used, which are the measured ones as overridden by the user's settings.
    std
        The standard deviation of the sampled values, scene included.
    value_range
        The range of the sampled values, from the lowest to the highest.
    context
        The neighbouring planes that help to restore a plane.
    second_exposure
        Another exposure of the same scene, if one was given.
    noise_map
        How σ varies across the plane, if it does.
    faults
        A phrase for each of the detector's faults, which also says what is done about it.
    keeps_outliers
        Whether the user asked for hot, dead and struck pixels to stay in the result.
    phase
        The phase in radians by which all complex pixels are rotated back. None means that no one phase suits the image,
        and the network removes a local phase instead.
    mismatch
        Why no model fits this noise, if none does.
    motion
        The stack's rigid motion, if it has any.
    is_registered
        Whether the result is delivered with that motion undone.
    """

    channel: Channel
    measured: tuple[NoiseModel, ...]
    noise: tuple[NoiseModel, ...]
    std: float = 0.0
    value_range: float = 0.0
    context: Context = field(default_factory=Context)
    second_exposure: SecondExposure | None = None
    noise_map: NoiseMap | None = None
    faults: tuple[str, ...] = ()
    keeps_outliers: bool = False
    phase: float | None = 0.0
    mismatch: str | None = None
    motion: Motion | None = None
    is_registered: bool = False

    @property
    def name(self) -> str:
        """The channel's name for messages, which is empty if it is the whole stack."""
        return self.channel.name

    @property
    def title(self) -> str:
        """The names of the stack and the channel, with which messages begin."""
        return ", ".join(filter(None, (self.channel.stack.name, self.name)))

    @property
    def channels(self) -> Sequence[Channel]:
        """The channels of the stack that this analysis is of. There are several only if they are denoised together."""
        return [self.channel]

    @property
    def network_inputs(self) -> Sequence["ChannelAnalysis"]:
        """The analyses of the images that the network is trained on and restores. Here that is the channel itself."""
        return [self]

    @property
    def signal_gain(self) -> float:
        """How many times better a spot stands out of the noise in all of `channels` than in `channel` alone."""
        return 1.0

    def describe_noise(self) -> str:
        """Describe the noise in a phrase for users."""
        return str(self.noise[0])

    def __str__(self) -> str:
        phrases = [f"{self.title}: {self.describe_noise()}", *self.findings]
        if isinstance(self.context, Neighbourhood):
            phrases.append(
                f"neighbouring planes along {self.context_axis} help, up to {self.context.max_distance} planes away"
            )
        if self.second_exposure is not None:
            if self.second_exposure.is_independent:
                phrases.append("the exposures are independent")
            else:
                phrases.append("the exposures share noise")
        return "; ".join(phrases) + "."

    @property
    def findings(self) -> list[str]:
        """A phrase for each thing that was found besides the noise model: faults, a map of σ, motion and a shift."""
        phrases = list(self.faults)
        phrases += [str(each) for each in (self.noise_map, self.motion) if each is not None]
        if self.second_exposure is not None and self.second_exposure.shift.any():
            shift_y, shift_x = self.second_exposure.shift
            phrases.append(f"a second exposure that is shifted by {shift_y:.1f} pixels in Y and {shift_x:.1f} in X")
        return list(dict.fromkeys(phrases))

    def announce(self) -> Task[None]:
        """Yield a notice of the findings, if there are any."""
        if self.findings:
            yield Notice(f"{self.title}: {'; '.join(self.findings)}.")

    @property
    def is_noisy(self) -> bool:
        """Whether every component has noise to remove."""
        return all(model.sigma > 0 for model in self.noise)

    @property
    def context_axis(self) -> str | None:
        """The name of the axis along which neighbouring planes help, if they do."""
        return None if self.context.axis is None else self.channel.grid_axes[self.context.axis]

    @property
    def has_context_in_time(self) -> bool:
        """Whether neighbouring planes help, and they may be the frames of a movie."""
        return self.channel.stack.may_be_time(self.context_axis or "")

    @property
    def is_spectrum_uncertain(self) -> bool:
        """Whether the noise's low frequencies were estimated from single real planes, where the specimen hides them."""
        has_differences = self.context.axis is not None or self.second_exposure is not None
        return self.noise[0].uncertainty > 0 and not has_differences and self.channel.encoding.is_real

    @property
    def can_estimate_error(self) -> bool:
        """Whether the error of a result can be estimated."""
        return self.is_noisy and self.noise[0].traits.sure_holds and self.mismatch is None

    @property
    def correction_error(self) -> float:
        """The mean square that the corrections add to a result's error, unseen by Stein's estimate of it (SURE)."""
        return sum(each.error for each in self.channel.corrections) / self.channel.encoding.components

    @property
    def units(self) -> Array:
        """The size of one standard unit in the data's units, as (component, 1, 1)."""
        return np.array([model.unit for model in self.noise])[:, None, None]

    @property
    def _origins(self) -> Array:
        return np.array([model.origin for model in self.noise])[:, None, None]

    def sigmas(self, box: Box) -> Array:
        """Return σ at the mean brightness for each pixel of a box, as (component, y, x)."""
        scale = (
            np.ones([part.stop - part.start for part in box]) if self.noise_map is None else self.noise_map.crop(box)
        )
        return np.array([model.sigma for model in self.noise])[:, None, None] * scale

    def to_standard(self, planes: AnyArray) -> AnyArray:
        """Return planes of (..., component, y, x) in standard units, as float32."""
        return self.change_to_standard(planes - convert_like(self._origins, planes))

    def change_to_standard(self, change: AnyArray) -> AnyArray:
        """Return a difference between planes in standard units, as float32."""
        rotated = self.channel.encoding.rotate_phase(change, -(self.phase or 0.0))
        return as_float32(rotated / convert_like(self.units, change))

    def from_standard(self, planes: AnyArray) -> AnyArray:
        """Return planes in the data's units. A tensor keeps its precision, and a NumPy array gets float64."""
        return self.change_from_standard(planes) + convert_like(self._origins, planes)

    def change_from_standard(self, change: AnyArray) -> AnyArray:
        """Return a difference between planes in the data's units."""
        return self.channel.encoding.rotate_phase(change * convert_like(self.units, change), self.phase or 0.0)
