"""Training and denoising in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.denoiser import Denoiser
from napari_esure.errors import InputError
from napari_esure.events import finish
from napari_esure.inference.restoration import check_passes
from napari_esure.io.inputs import Image, as_companion, as_stack, noise_recording
from napari_esure.networks.devices import own_modes
from napari_esure.reconstruction.custom import solve_any
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.operators import Operator
from napari_esure.settings import ReconstructionSettings, Settings
from napari_esure.training.fit import Fit, Source


def _fit(images: Sequence[Any], pairs: Sequence[Any], axes: str | None, noise_from: Any, settings: Settings) -> Fit:
    if not images or len(images) != len(pairs):
        raise InputError(f"There are {len(images)} images and {len(pairs)} second exposures; give one for each.")
    stacks = [as_stack(image, axes) for image in images]
    sources = [Source(s, as_companion(pair, s, "second exposure")) for s, pair in zip(stacks, pairs, strict=True)]
    return Fit(sources, settings, noise_recording(stacks[0], noise_from))


@own_modes()
def train(
    image: Image | list[Image],
    *,
    axes: str | None = None,
    pair: Image | list[Image] | None = None,
    noise_from: Image | None = None,
    **settings: Any,
) -> Denoiser:
    """Train a denoiser on noisy images alone.

    Parameters
    ----------
    image
        An array (NumPy, Dask, Zarr, ...), a `Stack` or a path; or a list of them, of any sizes.
    axes
        Such as ``"ZYX"``; guessed from the shape by default.
    pair
        A second exposure of each image.
    noise_from
        A recording of the noise alone.
    **settings
        Fields of `Settings`, such as ``method``, ``sigma``, ``time`` or ``seed``.

    References
    ----------
    M. Zhussip, S. Soltanayev and S. Y. Chun, "Extending Stein's unbiased risk estimator to train
    deep denoisers with correlated pairs of noisy images", NeurIPS 2019.
    """
    images = [*image] if isinstance(image, list | tuple) else [image]
    pairs = [*pair] if isinstance(pair, list | tuple) else [None] * len(images) if pair is None else [pair]
    return finish(_fit(images, pairs, axes, noise_from, Settings(**settings)).run())


@own_modes()
def reconstruct(
    measurements: Image,
    *,
    psf: Image | None = None,
    mask: Image | None = None,
    operator: Operator | None = None,
    axes: str | None = None,
    **settings: Any,
) -> Array:
    """Recover x from ``y = Ax + noise``, training by GSURE on the measurements alone.

    Parameters
    ----------
    psf
        A is a blur by this 2D or 3D point spread function.
    mask
        A is the centred, orthonormal Fourier transform, sampled where this is not zero.
    operator
        A is any object with ``forward`` and ``adjoint`` on NumPy arrays. It needs ``sigma``.
    **settings
        Fields of `ReconstructionSettings`.
    """
    if sum(given is not None for given in (psf, mask, operator)) != 1:
        raise InputError("Give one of psf, mask and operator.")
    chosen = ReconstructionSettings(**settings)
    if operator is not None:
        return finish(solve_any(np.asarray(measurements), operator, chosen))
    job = Reconstruction(as_stack(measurements, axes), chosen, psf, mask)
    finish(job.prepare())
    finish(job.write(result := np.empty(job.stack.shape, job.dtype)))
    return result


@own_modes()
def denoise(
    image: Image,
    *,
    axes: str | None = None,
    pair: Image | None = None,
    noise_from: Image | None = None,
    passes: int | None = None,
    **settings: Any,
) -> Array:
    """Train on an image and restore it. The parameters are those of `train` and `Denoiser.apply`.

    The noise is taken to have zero mean, and a variance that depends on brightness alone.

    Returns
    -------
    restored
        In the input's units, shape and axis order: float32, or complex64 where the phase is kept. Values that
        those cannot hold get double precision.

    Examples
    --------
    >>> import numpy as np
    >>> clean = np.add.outer(np.arange(96.0), np.arange(96.0))
    >>> noisy = np.random.default_rng(0).normal(clean, 20)
    >>> bool(np.std(denoise(noisy, steps=5) - clean) < 6)
    True
    """
    check_passes(passes)
    fit = _fit([image], [pair], axes, noise_from, Settings(**settings))
    finish(fit.run())
    return finish(fit.restoration(passes=passes).to_array())
