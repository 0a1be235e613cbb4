"""The library's function `examine`, which denoises an image and keeps all that is needed to judge the result.

It gives the estimated error of each channel, the residual (what was removed), a map of the error, and an HTML report.
`Denoiser.apply` returns only the pixels.
"""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import Image, as_stack
from napari_esure.io.writing import load_into_memory
from napari_esure.keywords import NoiseKeywords
from napari_esure.networks.devices import default_torch_state
from napari_esure.notebook import run_with_bar, wrap_like
from napari_esure.quality.verdict import Verdict
from napari_esure.results.options import OutputOptions
from napari_esure.results.outcome import Outcome, restore_and_assess
from napari_esure.settings import NoiseSettings
from napari_esure.workflows.report import write_report


@dataclass(frozen=True)
class Examination:
    """The result of `examine`. Printing it shows the verdict on each channel.

    Its arrays have the same form as those that `denoise` returns.
    """

    _image: Image  # as the user gave it, so that arrays can be returned in the same form
    _outcome: Outcome  # the result and its assessment
    _progress: bool  # whether long work shows a bar

    def __repr__(self) -> str:
        return "\n".join(map(str, self.verdicts))

    @property
    def restored(self) -> Any:
        """The denoised image."""
        return self._to_array(self._outcome.result)

    @property
    def verdicts(self) -> list[Verdict]:
        """A summary for each channel, with its noise and its estimated error."""
        return self._outcome.verdicts

    def residual(self) -> Any:
        """Return what was removed: the input less the result, or for speckle their ratio."""
        return self._compute_array(self._outcome.residual())

    def error_map(self) -> Any:
        """Return the local RMSE that is due to the noise left in the result.

        The map does not include the error from lost detail, and is NaN where the error is unknown.
        """
        return self._compute_array(self._outcome.restoration.error_map())

    @default_torch_state()
    def save_report(self, path: str | PathLike[str]) -> None:
        """Write one HTML page. An existing file is replaced, unless it is an input of the result."""
        write_report(Guard(self._outcome.result.inputs, overwrite=True).claim(Path(path)), self._outcome)

    def _compute_array(self, lazy: Stack) -> Any:
        return self._to_array(run_with_bar(load_into_memory(lazy), progress=self._progress))

    def _to_array(self, stack: Stack) -> Any:
        return wrap_like(self._image, self._outcome.restoration.stack, stack)


@default_torch_state()
def examine(
    denoiser: Denoiser,
    image: Image,
    *,
    axes: str | None = None,
    noise_from: Image | None = None,
    dark: Image | None = None,
    noise_map: Image | None = None,
    passes: int | None = None,
    strength: float = 1.0,
    progress: bool = True,
    **settings: Unpack[NoiseKeywords],
) -> Examination:
    """Restore an image, and keep what is needed to judge the result.

    Parameters
    ----------
    denoiser : Denoiser
        A trained model, from `train` or `Denoiser.load`.
    image, axes, noise_from, dark, noise_map, passes, strength, progress, **settings
        As for `Denoiser.apply`.

    Returns
    -------
    examination : Examination
        With ``restored``, ``verdicts``, ``residual()``, ``error_map()`` and ``save_report(path)``.

    Examples
    --------
    >>> import numpy as np, napari_esure as ne
    >>> noisy = np.random.default_rng(0).normal(np.add.outer(np.arange(96.0), np.arange(96.0)), 20)
    >>> found = examine(ne.train(noisy, steps=2), noisy, passes=1)
    >>> np.allclose(found.restored + found.residual(), noisy, atol=0.001)
    True
    """
    stack = as_stack(image, axes)
    calibration = CalibrationImages(noise_from, dark, noise_map)
    output = OutputOptions(passes=passes, strength=strength)
    preparation = denoiser.open_and_prepare(stack, NoiseSettings(**settings), calibration, output)
    restoration = run_with_bar(preparation, progress=progress)
    outcome = run_with_bar(restore_and_assess(restoration), progress=progress)
    return Examination(image, outcome, progress)
