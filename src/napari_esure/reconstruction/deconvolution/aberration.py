"""How the light of a real specimen departs from that of a perfect objective in one medium.

Each ray through the pupil has an angle θ to the axis, in the immersion medium. An aberration delays the rays by a path
that depends on that angle alone, so the point spread function (PSF) stays round, but differs above and below the focus.
"""

from dataclasses import dataclass

import numpy as np

from napari_esure.data.array_types import Array

SHAPE_POINTS = 100  # across the pupil, at which the depth of a shape's valley is looked for


@dataclass(frozen=True)
class Aberration:
    """The departures of one channel's PSF from the perfect one. With the defaults there are none.

    Attributes
    ----------
    sample_index : float
        The specimen's refractive index, or 0 if it is not known.
    depth : float
        The specimen's depth under the coverslip, in µm. It needs a `sample_index`.
    is_z_reversed : bool
        Whether the planes of the stack run towards the coverslip, and not away from it.
    spherical : float
        Spherical aberration that was fitted, in waves from peak to valley. It is positive for a specimen whose index
        is below the immersion's, if the planes run away from the coverslip.
    apparent_index : float
        The index of a specimen that would give the fitted aberration its shape. If it is below the numerical aperture
        (NA), it is also the NA that the light fills, and so sets the angle of the cone of haze. The steepest rays are
        often lost, in the objective too. It is 0 if nothing was fitted.
    """

    sample_index: float = 0.0
    depth: float = 0.0
    is_z_reversed: bool = False
    spherical: float = 0.0
    apparent_index: float = 0.0

    @property
    def is_symmetric(self) -> bool:
        """Whether the PSF is the same above and below the focus."""
        return not (self.spherical or self.depth)

    def limit_na(self, na: float) -> float:
        """Return the NA that the light fills. No ray that leaves a specimen has a higher one than its index."""
        return min(limit for limit in (na, self.apparent_index, self.sample_index) if limit)

    def compute_delay(self, angles: Array, max_angle: float, immersion: float, wavelength: float) -> Array:
        """Return the delay in waves of the rays at some `angles` up to `max_angle`, for a `wavelength` in µm.

        That of a mismatched medium is ``depth * (n_i cos θ_i - n_s cos θ_s) / wavelength``, with the indices and the
        angles in the specimen and the immersion [1]_.

        References
        ----------
        .. [1] Gibson and Lanni, Journal of the Optical Society of America A 9, 154, 1992.
        """
        delay = np.zeros_like(angles)
        if self.depth:
            delay += self.depth * _compute_mismatch(angles, immersion, self.sample_index) / wavelength
        if self.spherical:
            delay += self.spherical * _compute_unit_shape(angles, max_angle, immersion, self.apparent_index)
        return -delay if self.is_z_reversed else delay

    def describe(self, na: float) -> list[str]:
        """Return a phrase for each departure, given the objective's NA."""
        phrases = []
        if self.sample_index:
            phrases.append(f"a specimen of index {self.sample_index:g}")
        if self.depth:
            phrases.append(f"a depth of {self.depth:g} µm")
        return phrases + self.describe_fitted(na)

    def describe_fitted(self, na: float) -> list[str]:
        """Return a phrase for each departure that the user cannot give."""
        phrases = []
        if self.depth:
            phrases.append(f"planes that run {'towards' if self.is_z_reversed else 'away from'} the coverslip")
        if self.spherical:
            phrases.append(f"{self.spherical:.2g} waves of spherical aberration")
        if 0 < self.apparent_index < na:
            phrases.append(f"the haze of an effective NA of {self.limit_na(na):.2f}")
        return phrases


NO_ABERRATION = Aberration()


def _compute_mismatch(angles: Array, immersion: float, sample_index: float) -> Array:
    """Return the optical path by which rays differ for each unit of depth in a specimen."""
    axial_index = np.sqrt((sample_index**2 - (immersion * np.sin(angles)) ** 2).clip(0))
    return np.asarray(immersion * np.cos(angles) - axial_index)


def _compute_unit_shape(angles: Array, max_angle: float, immersion: float, sample_index: float) -> Array:
    """Return the delay of a mismatched specimen, without its defocus, and scaled to a valley of -1.

    Defocus is linear in the cosine of the angle, so it is the chord from the middle of the pupil to its rim.
    """

    def below_chord(at: Array) -> Array:
        ends = np.array([max_angle, 0])
        chord = np.interp(np.cos(at), np.cos(ends), _compute_mismatch(ends, immersion, sample_index))
        return np.asarray(_compute_mismatch(at, immersion, sample_index) - chord)

    grid = below_chord(np.linspace(0, max_angle, SHAPE_POINTS))
    return np.asarray(-below_chord(angles) / grid[np.abs(grid).argmax()])
