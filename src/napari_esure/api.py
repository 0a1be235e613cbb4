"""The library's main functions: `denoise`, `train` and `reconstruct`.

They need no clean images. A network is trained on the noisy data themselves, with a self-supervised loss that is based
on Stein's unbiased risk estimate (SURE), or on its extension to correlated pairs of images (extended SURE, or eSURE).
Each function opens its inputs as stacks (arrays with named axes), and hands the work to the subpackages.
`default_torch_state` shields that work from the caller's own torch settings, such as ``no_grad`` or autocasting.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias, Unpack

import numpy as np

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.denoiser import Denoiser, compute_result
from napari_esure.errors import InputError
from napari_esure.io.inputs import Image, as_companion, as_stack
from napari_esure.io.writing import load_into_memory, write_stack
from napari_esure.keywords import ReconstructionKeywords, TrainingKeywords
from napari_esure.motion.tracking import require_shift_axis
from napari_esure.networks.devices import default_torch_state
from napari_esure.notebook import run_with_bar, wrap_like
from napari_esure.reconstruction.choice import check_one_kind, choose_reconstruction
from napari_esure.reconstruction.custom import solve_with_operator
from napari_esure.reconstruction.operators import Operator
from napari_esure.results.options import OutputOptions
from napari_esure.settings import ReconstructionSettings, Settings
from napari_esure.training.fit import Fit, TrainingSource
from napari_esure.wording import errors_in_python_words

Start: TypeAlias = Denoiser | str | PathLike[str]  # a model to train further, or the path of its file


@default_torch_state()
def denoise(
    image: Image,
    *,
    axes: str | None = None,
    pair: Image | None = None,
    noise_from: Image | None = None,
    dark: Image | None = None,
    noise_map: Image | None = None,
    start_from: Start | None = None,
    passes: int | None = None,
    strength: float = 1.0,
    shifts: str | PathLike[str] | None = None,
    progress: bool = True,
    **settings: Unpack[TrainingKeywords],
) -> Any:
    """Train on an image and restore it.

    The noise is taken to have zero mean, and a variance that depends on brightness and position.

    Parameters
    ----------
    image : array, Stack or path
        An array may be of NumPy, Dask, Zarr or xarray, and is only read in parts.
    axes : str, optional
        Such as ``"ZYX"``. By default they come from the file, or are guessed from the shape.
    pair : array, Stack or path, optional
        A second exposure of the same scene. It serves training only, unless ``merge=True``, which restores one image
        from both.
    noise_from : array, Stack or path, optional
        A recording of the noise alone.
    dark : array, Stack or path, optional
        Dark frames, for each pixel's offset and read noise. The mean offset is kept.
    noise_map : array, Stack or path, optional
        One plane whose values are proportional to the noise's standard deviation σ, such as a g-factor map. By default
        the map is measured on the image.
    start_from : Denoiser or path, optional
        A model to train further. A copy is trained, so the given model does not change.
    passes : int, optional
        How many flips and transposes to average, from 1 to 8. By default small images get 8, and large ones 1.
    strength : float, optional
        The result is ``strength * restored + (1 - strength) * image``.
    shifts : path, optional
        A CSV file to write a movie's motion to. With ``register=True`` the motion is also removed from the result.
    progress : bool, optional
        Whether long work shows a bar.
    **settings
        Fields of `Settings`, such as ``method``, ``sigma``, ``time`` or ``seed``.

    Returns
    -------
    restored : ndarray, or DataArray if the image was one
        In the input's units, shape and axis order: float32, or complex64 where the phase is kept. The result has double
        precision if single precision cannot hold its values.

    Examples
    --------
    >>> import numpy as np
    >>> clean = np.add.outer(np.arange(96.0), np.arange(96.0))
    >>> noisy = np.random.default_rng(0).normal(clean, 20)
    >>> bool(np.std(denoise(noisy, steps=5) - clean) < 6)
    True
    """
    output = OutputOptions(passes=passes, strength=strength)
    calibration = CalibrationImages(noise_from, dark, noise_map)
    fit = _set_up_fit([image], [pair], axes, calibration, start_from, Settings(**settings))
    stack = fit.sources[0].stack
    if shifts is not None:
        require_shift_axis(stack, fit.settings.repeats)  # so that a mistake costs no training
    run_with_bar(fit.run(), progress=progress)
    restoration = fit.make_restoration(passes=output.passes, strength=output.strength)
    result = run_with_bar(compute_result(restoration, shifts), progress=progress)
    return wrap_like(image, stack, result)


@default_torch_state()
def train(
    image: Image | list[Image],
    *,
    axes: str | None = None,
    pair: Image | list[Image] | None = None,
    noise_from: Image | None = None,
    dark: Image | None = None,
    noise_map: Image | None = None,
    start_from: Start | None = None,
    progress: bool = True,
    **settings: Unpack[TrainingKeywords],
) -> Denoiser:
    """Train a denoiser on noisy images alone, with the same assumptions about the noise as `denoise`.

    Parameters
    ----------
    image : array, Stack or path; or a list of them
        They may differ in size.
    axes, noise_from, dark, noise_map, start_from, progress, **settings
        As for `denoise`.
    pair : array, Stack or path; or a list of them, optional
        A second exposure of each image.

    Returns
    -------
    denoiser : Denoiser
        To apply to these images or others, and to save.

    References
    ----------
    .. [1] M. Zhussip, S. Soltanayev and S. Y. Chun, "Extending Stein's unbiased risk estimator to train
           deep denoisers with correlated pairs of noisy images", NeurIPS 2019.

    Examples
    --------
    >>> import numpy as np
    >>> first, second = np.random.default_rng(0).normal(100, 10, (2, 64, 64))
    >>> train([first, second[:40]], steps=2).description.method
    'esure'
    """
    images = _as_list(image)
    pairs = [None] * len(images) if pair is None else _as_list(pair)
    calibration = CalibrationImages(noise_from, dark, noise_map)
    fit = _set_up_fit(images, pairs, axes, calibration, start_from, Settings(**settings))
    return run_with_bar(fit.run(), progress=progress)


@default_torch_state()
@errors_in_python_words()  # for errors in the optics, which arise before `run_with_bar` can reword them
def reconstruct(
    measurements: Image,
    *,
    psf: Image | None = None,
    bead: Image | None = None,
    mask: Image | None = None,
    operator: Operator | None = None,
    axes: str | None = None,
    save_psf: str | PathLike[str] | None = None,
    progress: bool = True,
    **settings: Unpack[ReconstructionKeywords],
) -> Any:
    """Recover x from ``y = Ax + noise``, from the measurements alone: deconvolve, or fill in k-space.

    By default A is the blur of the optics that ``na``, ``wavelength``, ``immersion`` and ``microscope`` describe, or
    that the file's metadata describe. A widefield stack's aberration is fitted, unless ``depth`` is given.
    What A does not measure is inferred, not known.

    Parameters
    ----------
    measurements : array, Stack or path
        A blurred image, or centred k-space.
    psf : array, Stack or path, optional
        A is a blur by this 2D or 3D point spread function.
    bead : array, Stack or path, optional
        A is the blur that this image of one bead shows. It may have a background, and be off centre.
    mask : array, Stack or path, optional
        A is the centred, orthonormal Fourier transform, sampled where this mask is not zero. If ``coils`` names an axis
        of receiver coils, all the coils are combined into one image.
    operator : optional
        A is any object with ``forward`` and ``adjoint`` on NumPy arrays. It needs ``sigma``.
    axes : str, optional
        The axes of the measurements, as for `denoise`.
    save_psf : path, optional
        A file to write the PSF to.
    progress : bool, optional
        Whether long work shows a bar.
    **settings
        Fields of `ReconstructionSettings`.

    Returns
    -------
    image : ndarray, or DataArray if a blurred image was given as one
        In the units of the measurements, and of their shape unless ``coils`` or `operator` gives another.

    References
    ----------
    .. [2] Y. C. Eldar, "Generalized SURE for exponential families: applications to regularization",
           IEEE Transactions on Signal Processing, 2009.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy import ndimage
    >>> sharp = np.kron(np.eye(4), np.full((12, 12), 100.0))
    >>> blurred = np.random.default_rng(0).normal(ndimage.uniform_filter(sharp, 5), 1)
    >>> bool(np.std(reconstruct(blurred, psf=np.ones((5, 5)), steps=2) - sharp) < np.std(blurred - sharp) / 2)
    True
    """
    chosen = ReconstructionSettings(**settings)  # type: ignore[arg-type]  # it also takes a number in place of a tuple
    if operator is not None:
        check_one_kind(chosen, psf=psf, bead=bead, mask=mask, operator=operator, save_psf=save_psf)
        return run_with_bar(solve_with_operator(np.asarray(measurements), operator, chosen), progress=progress)
    job = choose_reconstruction(as_stack(measurements, axes), chosen, psf, bead, mask)
    lazy_result = run_with_bar(job.prepare(), progress=progress)
    if save_psf is not None:
        write_stack(save_psf, job.psf())
    result = run_with_bar(load_into_memory(lazy_result), progress=progress)
    is_blur = mask is None and not chosen.coils  # the coordinates of k-space are not the image's
    return wrap_like(measurements if is_blur else None, job.stack, result)


def _as_list(images: Image | list[Image]) -> list[Any]:
    return list(images) if isinstance(images, list | tuple) else [images]


def _set_up_fit(
    images: Sequence[Any],
    pairs: Sequence[Any],
    axes: str | None,
    calibration: CalibrationImages[Image],
    start: Start | None,
    settings: Settings,
) -> Fit:
    """Open all the inputs, and return a `Fit`: a training run that has yet to start."""
    if not images or len(images) != len(pairs):
        raise InputError(f"There are {len(images)} images and {len(pairs)} second exposures; give one for each.")
    stacks = [as_stack(image, axes) for image in images]
    sources = [
        TrainingSource(stack, as_companion(pair, stack, "second exposure"))
        for stack, pair in zip(stacks, pairs, strict=True)
    ]
    model = start if start is None or isinstance(start, Denoiser) else Denoiser.load(start, device="cpu")
    return Fit(sources, settings, calibration.open_for(stacks[0]), model)
