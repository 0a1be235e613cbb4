"""The spectral axis: one along which the same scene is measured many times, with another setting each time.

The planes along such an axis are mixtures of a few components, so they can be denoised together. An axis's letter
cannot say that, since C may hold unrelated stains and Q stage positions. A reader therefore marks the axis where its
file names it, and a `Stack` follows that mark through every change of its axes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

SpectralKind: TypeAlias = Literal["wavelength", "lifetime", "energy", "echo", "diffusion"]

# The letters that a spectral axis may have. It is T only if its file gives it a unit or the type of time.
SPECTRAL_LETTERS = "CQT"

# The names that files and xarrays give to each kind of axis, in lower case and without spaces or punctuation.
_NAMES: dict[SpectralKind, tuple[str, ...]] = {
    "wavelength": (
        *("wavelength", "wavelengths", "lambda", "λ", "wl", "spectrum", "spectra", "spectral"),
        *("emission", "emissionwavelength", "excitation", "excitationwavelength"),
        *("wavenumber", "wavenumbers", "ramanshift"),
    ),
    "lifetime": ("lifetime", "lifetimes", "tau", "τ", "microtime", "tcspc", "flim", "decay"),
    "energy": ("energy", "energies", "energyloss", "photonenergy", "bindingenergy", "kineticenergy"),
    "echo": ("echo", "echoes", "echos", "echotime", "echotimes", "te"),
    "diffusion": ("diffusion", "dwi", "bval", "bvals", "bvalue", "bvalues", "bvec", "bvecs", "gradient", "gradients"),
}
_KIND_BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names}


class SpectralAxis(NamedTuple):
    """An axis that a file names as a spectrum or the like.

    Attributes
    ----------
    position : int
        Its index in the stack's axes.
    kind : str
        What varies along it: "wavelength", "lifetime", "energy", "echo" or "diffusion".
    """

    position: int
    kind: SpectralKind


class SpectralMark(NamedTuple):
    """A spectral axis, with the letters and the shape of the stack in which it has that position."""

    axis: SpectralAxis
    axes: str
    shape: tuple[int, ...]

    def find_in(self, axes: str, shape: tuple[int, ...]) -> SpectralAxis | None:
        """Return where the axis is in a stack that was made from the marked one, or None if it is gone or in doubt.

        It must still have its letter and its length. Other axes may have been renamed, cropped, removed, or added in
        front. Moved axes cannot be told from renamed ones, so whoever transposes a stack must mark it anew.
        """
        before = list(zip(self.axes, self.shape, strict=True))
        after = list(zip(axes, shape, strict=True))
        position = self.axis.position
        matches = [index for index, axis in enumerate(after) if axis == before[position]]
        if len(after) == len(before):
            return self.axis if position in matches else None
        if after[-len(before) :] == before:
            return self.axis._replace(position=position + len(after) - len(before))
        # Q may be repeated. If another Q is as long, there is no telling which of the two was removed.
        is_unique = len(matches) == 1 and before.count(before[position]) == 1
        return self.axis._replace(position=matches[0]) if is_unique else None


def find_spectral_kind(name: object) -> SpectralKind | None:
    """Return the kind of axis that a name such as "Energy loss" or "wavelength (nm)" stands for, if any."""
    without_unit = re.split(r"[(\[]", str(name).lower())[0]
    return _KIND_BY_NAME.get(re.sub(r"[\W_]", "", without_unit))


def choose_spectral_axis(kinds: Iterable[SpectralKind | None], axes: str, shape: Sequence[int]) -> SpectralAxis | None:
    """Return the longest axis that has a kind, one of `SPECTRAL_LETTERS` and several planes, if any."""
    candidates = [
        SpectralAxis(position, kind)
        for position, kind in enumerate(kinds)
        if kind and axes[position] in SPECTRAL_LETTERS and shape[position] > 1
    ]
    return max(candidates, key=lambda axis: shape[axis.position], default=None)
