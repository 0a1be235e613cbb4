"""Mix the restored eigenimages of joined channels into those channels again.

With the whitened channels z, the spectra U, and the eigenimages t before and t̂ after denoising::

    result = U t̂ + gated(z - U t)

The gates come from a test of all channels (`remainder.py`). So a box is first examined, and only then can any of its
channels be restored. A constant is added to each, so that its sum is that of the input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.analysis.joint.eigenimages import MIN_RELATIVE_VARIANCE
from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box
from napari_esure.data.validity import find_invalid, find_missing
from napari_esure.inference.joint.remainder import GRID, RemainderTest, keep_gated
from napari_esure.noise.batch import BatchNoise

MIN_REMAINDER_VARIANCE = 1e-4  # in whitened units; only keeps a channel without a remainder from dividing by zero


class ExaminedBox(NamedTuple):
    """A box of one plane, with all that it takes to restore any of its channels.

    Attributes
    ----------
    noisy, restored : ndarray of (eigenimage, y, x)
        The eigenimages before and after denoising. Both are 0 at invalid pixels.
    is_valid : ndarray of (y, x)
        The pixels that hold a measurement.
    gates : sequence of ndarray
        Where the remainder is kept, at each level of its pyramid.
    """

    noisy: Array
    restored: Array
    is_valid: Array
    gates: Sequence[Array]


def examine_remainder(analysis: JointAnalysis, index: Index, box: Box, noisy: Array, restored: Array) -> ExaminedBox:
    """Test the remainder of all channels in a box, given its eigenimages before and after denoising."""
    basis = analysis.basis
    is_valid = ~find_invalid(noisy.real)
    examined = ExaminedBox(np.where(is_valid, noisy, 0), np.where(is_valid, restored, 0), is_valid, gates=())
    eigenimage_variances = basis.predict_eigenimage_variances(examined.restored).clip(MIN_RELATIVE_VARIANCE)
    eigenimage_analysis = analysis.eigenimage_analyses[0]
    assert eigenimage_analysis.noise_map is not None
    map_variance = eigenimage_analysis.noise_map.crop(box)[0] ** 2  # the part that all channels and planes share

    autocorrelation = eigenimage_analysis.noise[0].autocorrelation
    test = RemainderTest(autocorrelation, int(np.count_nonzero(basis.scales)), basis.rank)
    for numbers in analysis.joined.chunks:
        remainder = _compute_remainder(analysis, examined, analysis.joined.read(numbers, index, box), numbers)
        variance = _predict_remainder_variance(analysis, examined, eigenimage_variances, numbers) * map_variance
        photon_values = torch.from_numpy(basis.slopes[numbers].astype(np.float32))
        variance_tensor = _to_tensor(analysis, variance)[:, :1].clamp_(min=MIN_REMAINDER_VARIANCE)
        test.add(_to_tensor(analysis, remainder), variance_tensor, photon_values[:, None, None, None])
    return examined._replace(gates=[gate.numpy() for gate in test.make_gates()])


def recombine(
    analysis: JointAnalysis, examined: ExaminedBox, numbers: slice, index: Index, window: Box, box: Box
) -> Array:
    """Return a box of some restored channels as (channel, y, x). `examined` covers a `window` that holds the box."""
    basis = analysis.basis
    planes = analysis.joined.read(numbers, index, window)
    removed = _compute_remainder(analysis, examined, planes, numbers)
    if examined.gates[-1].any():  # the last gate is open wherever any is
        kept = keep_gated(_to_tensor(analysis, removed), [torch.from_numpy(gate) for gate in examined.gates])
        height, width = removed.shape[1:]
        removed -= analysis.channel.encoding.encode(kept[..., :height, :width].numpy())[:, 0]
    removed += basis.mix(examined.noisy - examined.restored, numbers)

    in_box = (..., *relative_box(box, window))
    planes = planes[in_box]
    is_changed = examined.is_valid[in_box] & ~find_missing(planes[:, None]) & (basis.scales[numbers, None, None] > 0)
    removed = removed[in_box] * is_changed
    removed -= removed.sum((1, 2), keepdims=True) / is_changed.sum((1, 2), keepdims=True).clip(1)
    restored = correct_bias(analysis, planes - basis.scales[numbers, None, None] * removed, numbers)
    return np.where(is_changed, restored, planes)


def _compute_remainder(analysis: JointAnalysis, examined: ExaminedBox, planes: Array, numbers: slice) -> Array:
    remainder = analysis.basis.whiten(planes, numbers)
    remainder -= analysis.basis.mix(examined.noisy, numbers)
    remainder *= examined.is_valid
    return remainder


def _predict_remainder_variance(
    analysis: JointAnalysis, examined: ExaminedBox, eigenimage_variances: Array, numbers: slice
) -> Array:
    """Return the variance of the noise in the remainder of some channels.

    A channel of leverage h keeps ``1 - h`` of its own noise there, and gets some from the others by the eigenimages.
    """
    basis = analysis.basis
    mean_variances = basis.variances[numbers, None, None]
    own = mean_variances + basis.slopes[numbers, None, None] * basis.mix(examined.restored, numbers).real
    own = np.maximum(own, MIN_RELATIVE_VARIANCE * mean_variances)
    from_others = np.tensordot(basis.powers[numbers], eigenimage_variances, axes=1)
    kept_fractions = 1 - basis.leverages[numbers, None, None]
    return np.asarray(kept_fractions * (kept_fractions * own + from_others))


def _to_tensor(analysis: JointAnalysis, planes: Array) -> Tensor:
    """Return planes as (channel, component, y, x), padded with zeros to the pyramid's grid."""
    components = analysis.channel.encoding.decode(planes[:, None]).astype(np.float32)
    height, width = planes.shape[1:]
    return functional.pad(torch.from_numpy(components), (0, -width % GRID, 0, -height % GRID))


def correct_bias(analysis: JointAnalysis, restored: Array, numbers: slice) -> Array:
    """Remove any bias of the noise, such as the Rician floor, with the standard deviation that each channel has."""
    model = analysis.noise[0]
    if model.traits.keeps_brightness:
        return restored
    sigmas = np.where(analysis.family_sigmas[numbers] > 0, analysis.family_sigmas[numbers], 1)[:, None, None]
    standard = torch.from_numpy(restored / sigmas)[:, None]
    noise = BatchNoise.from_models([[replace(model, sigma=1.0)]])
    return np.asarray(noise.correct_bias(standard, standard)[:, 0].numpy() * sigmas)
