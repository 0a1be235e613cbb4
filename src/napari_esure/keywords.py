"""The types of the public functions' ``**settings``, so that editors and type checkers know the keywords.

Each public class lists the fields of a class in `settings.py`, which gives the meanings and the defaults. A test checks
that the two agree. With ``total=False``, every keyword is optional.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict

from napari_esure.settings import Family, Network


class NoiseKeywords(TypedDict, total=False):
    """The fields of `NoiseSettings`, for applying a model."""

    noise: Literal["auto", Family]
    sigma: float | Literal["mad"] | None
    gain: float | None
    intercept: float | None
    skew: float | None
    read_noise: float | None
    correlation: tuple[float, float] | None
    stripes: tuple[float, float] | None
    looks: float | None
    speckle_scale: Literal["auto", "intensity", "amplitude", "db"]
    keep_outliers: bool
    ignore: str | None
    remove: str | None
    context: int | None
    register: bool
    joint: Literal["auto", "none", "C", "T", "Z", "Q"]
    by_channel: str | None


class _RunKeywords(TypedDict, total=False):
    """The fields that training and reconstruction have in common. It only saves listing them twice."""

    time: float | None
    steps: int | None
    seed: int
    device: str


class TrainingKeywords(NoiseKeywords, _RunKeywords, total=False):
    """The fields of `Settings`, for `train` and `denoise`."""

    method: Literal["auto", "esure", "sure", "n2n"]
    repeats: str | None
    merge: bool
    blind: tuple[float, float] | None
    network: Network
    from_scratch: bool
    divergence: Literal["auto", "added-noise", "finite-difference", "exact"]
    epsilon: float
    batch: int | None


class ReconstructionKeywords(_RunKeywords, total=False):
    """The fields of `ReconstructionSettings`, for `reconstruct`."""

    na: float | None
    wavelength: float | Sequence[float] | None
    immersion: str | float | None
    microscope: Literal["auto", "widefield", "confocal", "two-photon"]
    excitation: float | Sequence[float] | None
    pinhole: float | None
    sample_index: float | None
    depth: float | None
    pixel_size: float | None
    z_step: float | None
    offset: float | Sequence[float] | None
    coils: str | None
    sigma: float | None
    ignore: str | None
    remove: str | None
    iterations: int | None
    regulariser: float
