"""A result together with all that is needed to judge it, for the library."""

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
from napari_esure.notebook import run, wrap_like
from napari_esure.quality.verdict import Verdict
from napari_esure.results.options import OutputOptions
from napari_esure.results.outcome import Outcome, restore_and_assess
from napari_esure.settings import NoiseSettings
from napari_esure.workflows.report import write_report


@dataclass(frozen=True)
class Examination:
    """What `examine` returns. Printed, it gives the verdict on each channel. Its arrays are as from `denoise`."""

    _image: Image
    _outcome: Outcome
    _progress: bool

    def __repr__(self) -> str:
        return "\n".join(map(str, self.verdicts))

    @property
    def restored(self) -> Any:
        """The result."""
        return self._array(self._outcome.result)

    @property
    def verdicts(self) -> list[Verdict]:
        """One for each channel, with its noise and its estimated error."""
        return self._outcome.verdicts

    def residual(self) -> Any:
        """What was removed: the input less the result, or for speckle their ratio."""
        return self._computed(self._outcome.residual())

    def error_map(self) -> Any:
        """The local RMSE, from the noise that remains. It leaves out detail that was lost, and is NaN if unknown."""
        return self._computed(self._outcome.restoration.error_map())

    @default_torch_state()
    def save_report(self, path: str | PathLike[str]) -> None:
        """Write one HTML page. An existing file is replaced, unless the result was made from it."""
        write_report(Guard(self._outcome.result.inputs, overwrite=True).claim(Path(path)), self._outcome)

    def _computed(self, lazy: Stack) -> Any:
        return self._array(run(load_into_memory(lazy), progress=self._progress))

    def _array(self, stack: Stack) -> Any:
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
    preparing = denoiser.prepare_as_told(stack, NoiseSettings(**settings), calibration, output)
    restoration = run(preparing, progress=progress)
    outcome = run(restore_and_assess(restoration), progress=progress)
    return Examination(image, outcome, progress)
