"""What is kept of one result for the summary. It is plain JSON, so its keys are a stored format."""

from typing import TypedDict

from napari_esure.quality.recovery.measure import TargetKind


class Source(TypedDict):
    """An input, and how it was opened.

    Attributes
    ----------
    name : str
        Its name in the table.
    path : str or None
        Its file, if that is known.
    position : int or None
        Its number among the images of that file, if all positions were taken.
    image, axes : str or None
        What the user gave as --image and --axes.
    """

    name: str
    path: str | None
    position: int | None
    image: str | None
    axes: str | None


class StoredError(TypedDict):
    """An estimated RMSE (`value`) with its 95% interval, and the range of the input's values (`peak`)."""

    value: float
    low: float
    high: float
    peak: float


class ChannelFigures(TypedDict):
    """The figures of one channel of a result. Intensities are in the data's units.

    Attributes
    ----------
    name : str
        The channel's name, which may be empty.
    kind : str
        A label that is the same for the channels of other files with which this one can be compared.
    pixels : int
        The number of its pixels.
    noise : float
        The noise's standard deviation σ in the input, at the mean brightness.
    error : StoredError or None
        The result's error, if it can be estimated.
    reliable_above : dict
        The amplitude over which "spots", and in a movie "transients", keep their intensity. It is None if none that
        was tried did, and absent if it was not measured.
    brightness : float
        The input's mean.
    contrast : float
        The difference between the brightest and the darkest part of the result.
    prominence : float
        By how much anything in the result stands out from a smooth background.
    averaged_planes : int
        Roughly how many planes were averaged for each plane of the result. It is 1 for a single image.
    saturated : float
        The fraction of the input's pixels that are at the detector's maximum.
    shown_range : float
        The difference between the values that its thumbnail shows as white and as black.
    corrections : list of str
        A phrase for each thing that was found besides the noise, which says what was done about it.
    lost_specimen : bool
        Whether what was removed may hold some of the specimen.
    warnings : list of str
        The warnings on this channel or on its whole file.
    """

    name: str
    kind: str
    pixels: int
    noise: float
    error: StoredError | None
    reliable_above: dict[TargetKind, float | None]
    brightness: float
    contrast: float
    prominence: float
    averaged_planes: int
    saturated: float
    shown_range: float
    corrections: list[str]
    lost_specimen: bool
    warnings: list[str]


class ResultFigures(TypedDict):
    """The figures and the thumbnail of each channel of a result, and all its warnings.

    A thumbnail is a JPEG in base 64. A reconstruction has only the warnings.
    """

    channels: list[ChannelFigures]
    thumbnails: list[str]
    warnings: list[str]
