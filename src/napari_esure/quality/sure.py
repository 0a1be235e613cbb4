"""The terms of SURE at each pixel of a result, and the map of its error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import to_device
from napari_esure.data.boxes import align_box, box_shape, clip_box, pad_box, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.correction import CorrectedPlanes, undo_corrections
from napari_esure.data.stack import Box
from napari_esure.inference.blocks import crop_noise
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.stages import pad_to_grid
from napari_esure.networks.fusion import Neighbours, Restorer
from napari_esure.networks.model import GRID
from napari_esure.noise.batch import EPSILON, BatchNoise

MIN_ERROR = 0.1  # in σ; about what the network leaves in an empty region
MAP_PROBES = 6  # that the map averages; each costs a pass
MAP_SIGMA = 3  # pixels, of the Gaussian that smooths it
MAP_HALO = 32  # pixels


class SureTerms(NamedTuple):
    """Arrays of (plane, component, y, x), in standard units. The first four are those of `stein_terms`, for the result
    as it is delivered.
    """

    sure: Array
    propagated: Array
    variance: Array
    output_variance: Array
    faults: Array  # the square of what the corrections took out, which a strength under 1 brings back
    valid: Array  # plane, y, x
    seen: tuple[Array, ...]  # by the network: its result, its residual, the noise passed and the noise's variance


def stein_terms(
    model: Restorer,
    y: Tensor,
    noise: BatchNoise,
    neighbours: Neighbours | None,
    generator: torch.Generator,
    restored: Tensor | None = None,
    probes: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """For each pixel: SURE, the noise passed, the noise's variance, the result's variance, and the result of one pass.

    No error is below the result's variance, whereas a network may pass next to nothing of a pixel's own noise.
    Flips change these too little to matter, so one orientation measures them, whatever gave `restored`.
    """
    plain, passed, least = model(y, noise, neighbours), torch.zeros_like(y), torch.zeros_like(y)
    restored = plain if restored is None else restored
    for _ in range(probes):
        probe = noise.probe(y, restored, generator)
        change = model(y + probe.step, noise, neighbours) - plain
        passed, least = (
            passed + probe.weight * change / probes,
            least + probe.gain * (change - probe.drift) ** 2 / probes,
        )
    if neighbours is not None:
        least = output_variance(model, y, noise, neighbours, plain, generator)
    variance = noise.unbiased_variance(y, restored)
    return (y - restored).square() - variance + 2 * passed, passed, variance, least, plain


def output_variance(
    model: Restorer, y: Tensor, noise: BatchNoise, neighbours: Neighbours, plain: Tensor, generator: torch.Generator
) -> Tensor:
    """What the noise of all the planes leaves in the result."""
    size = EPSILON * noise.std(plain)
    moved: Tensor = model(y + size * noise.draw(y, generator), noise, neighbours.add_noise(size, noise, generator))
    return ((moved - plain) / size).square() * noise.variance(plain)


def measure_terms(
    predictor: Predictor,
    indices: Sequence[Index],
    box: Box,
    planes: CorrectedPlanes,
    known: Array | None = None,
    probes: int = 1,
) -> SureTerms:
    """Return the terms for one block, whose `planes` the caller has inspected. Its result may be `known` already."""
    analysis = predictor.analysis
    with torch.inference_mode():
        block, neighbours = predictor.reader.read(indices, box)
        y = block.standard
        noise = crop_noise(analysis, predictor.noise, box)
        if known is None:
            restored = predictor.stages(y, noise, neighbours, block.flux)
        else:
            restored = to_device(analysis.to_standard(np.where(planes.invalid[:, None], np.nan, known)), y.device)
        restored = noise.expected(restored.where(restored.isfinite(), y))
        generator = torch.Generator(y.device).manual_seed(hash((*indices[0], box[0].start, box[1].start)) % 2**31)
        stages = predictor.stages.for_probing()
        *terms, varied, plain = stein_terms(stages.mean, y, noise, neighbours, generator, restored, probes)
        parts = *adjust_for_bias_correction(terms, y, plain, noise), varied, restored, y - restored, *terms[1:]
        sure, passed, variance, least, *seen = torch.stack([part.expand_as(y) for part in parts]).cpu().double().numpy()
    # Undoing the corrections stretches the error.
    corrections = analysis.channel.corrections
    gains = np.subtract(*(undo_corrections(np.full(sure.shape[1:], value), box, corrections) for value in (1.0, 0.0)))
    square = np.mean(gains**2, (1, 2), keepdims=True)
    with np.errstate(invalid="ignore"):
        faults = planes.recorded - undo_corrections(planes.values.copy(), box, corrections)
    return SureTerms(
        sure * square,
        passed * square,
        variance * square,
        least * square,
        np.where(planes.invalid[:, None], 0, faults / analysis.units) ** 2,
        ~(planes.invalid | planes.filled),
        tuple(seen),
    )


def adjust_for_bias_correction(terms: Sequence[Tensor], y: Tensor, restored: Tensor, noise: BatchNoise) -> list[Tensor]:
    """The terms after the family's last step, whose slope near a Rician floor has no limit."""
    if not noise.has_bias_correction:
        return [*terms]
    sure, passed, variance = terms
    result = noise.correct_bias(y, restored)
    nearby = functional.interpolate(functional.avg_pool2d(pad_to_grid(passed), GRID), scale_factor=GRID)
    square = nearby[..., : y.shape[-2], : y.shape[-1]].maximum(MIN_ERROR**2 * variance)
    below, above = ((noise.correct_bias(y, restored + sign * square.sqrt()) - result).square() for sign in (-1, 1))
    added = (below + above) / 2 - square
    return [sure + added, passed + added, variance]


def local_error(predictor: Predictor, indices: Sequence[Index], box: Box) -> Array:
    """Return for one block the RMS of the noise that reaches the result around each pixel, without any lost detail."""
    analysis = predictor.analysis
    if not analysis.has_error:
        return np.full((len(indices), analysis.channel.encoding.components, *box_shape(box)), np.nan)
    wider = clip_box(align_box(pad_box(box, (MAP_HALO, MAP_HALO)), GRID), analysis.channel.plane_shape)
    planes = analysis.channel.inspect_planes(indices, wider)
    terms = measure_terms(predictor, indices, wider, planes, probes=MAP_PROBES)
    kept = predictor.output_stage.strength
    rest = 1 - kept
    squares = (kept**2 * analysis.noise[0].error_ratio + 2 * kept * rest) * terms.propagated + rest**2 * terms.variance
    valid = terms.valid[:, None]
    smooth = ndimage.gaussian_filter(squares * valid + rest**2 * terms.faults, MAP_SIGMA, axes=(2, 3))
    smooth /= ndimage.gaussian_filter(valid * 1.0, MAP_SIGMA, axes=(2, 3)) + 1e-9
    return np.asarray(np.sqrt(smooth.clip(0)) * analysis.units * ~planes.invalid[:, None])[
        ..., *relative_box(box, wider)
    ]
