"""Measure the terms of Stein's unbiased risk estimate (SURE) at each pixel of a denoised result.

For a denoiser h and a noisy image y, ``(y - h(y))² - σ² + 2 σ² div h`` has the mean of the squared error of h(y). The
divergence ``div h`` is the derivative of each output pixel with respect to the same input pixel. It is measured with
probes, which are small random changes of the input. The term ``σ² div h`` is called the propagated noise: it is the
part of the noise that reaches the result. `error.py` turns these terms into an estimate for a whole image, and
`error_map.py` into a map.

Values are in standard units, in which the noise at the typical brightness has a σ of 1. Arrays are (plane, component,
row, column), where a component is one of a pixel's real values, such as one colour of RGB. A window is a rectangle, or
box, of some planes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import to_device
from napari_esure.data.channel import Index
from napari_esure.data.correction import CorrectedPlanes, undo_corrections
from napari_esure.data.stack import Box
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.stage_inputs import StageInputs
from napari_esure.inference.stages import pad_to_grid
from napari_esure.networks.fusion import Neighbours, Restorer
from napari_esure.networks.model import GRID
from napari_esure.noise.batch import PROBE_STEP, BatchNoise

MIN_NETWORK_ERROR = 0.1  # in units of the noise's σ; about the error that the network leaves even in an empty region


class ReadWindow(NamedTuple):
    """A window of a channel, with its pixels.

    Attributes
    ----------
    indices, box
        Its planes, and its rows and columns.
    planes : CorrectedPlanes
        The input there, as `Channel.inspect_planes` gives it.
    result : ndarray or None
        The result there, in the data's units, if it has been computed already.
    weight : float
        The relative weight of its pixels in a mean over the channel.
    """

    indices: Sequence[Index]
    box: Box
    planes: CorrectedPlanes
    result: Array | None = None
    weight: float = 1.0


class SteinTerms(NamedTuple):
    """The terms of SURE for a network's output, as tensors of (plane, component, row, column).

    Attributes
    ----------
    sure : Tensor
        The estimate of the squared error.
    propagated : Tensor
        The propagated noise.
    variance : Tensor
        The variance of the noise in the input.
    output_variance : Tensor
        The variance of the output, which is a lower bound on its squared error. The propagated noise can fall below
        it, since a network may let through almost none of a pixel's own noise, but much of its neighbours' noise.
    single_pass : Tensor
        The output of one pass, without averaging over flips.
    """

    sure: Tensor
    propagated: Tensor
    variance: Tensor
    output_variance: Tensor
    single_pass: Tensor


class NetworkTerms(NamedTuple):
    """A window as the network saw it: before any bias of the noise is removed, and with all corrections in place.

    The corrections are those of the detector. Some, such as the gains of a colour mosaic, are undone in the final
    result. All fields are arrays of (plane, component, row, column). The `residual` is the input less the `restored`
    image, and `propagated` and `variance` are as in `SteinTerms`.
    """

    restored: Array
    residual: Array
    propagated: Array
    variance: Array


class SureTerms(NamedTuple):
    """The terms of SURE for a window of the final result, as arrays of (plane, component, row, column).

    Attributes
    ----------
    sure, propagated, variance, output_variance : ndarray
        As in `SteinTerms`.
    faults : ndarray
        The square of what the detector corrections took out. Blending the input into the result brings it back.
    valid : ndarray of bool
        The pixels that hold a measurement and were not replaced as outliers, as (plane, row, column).
    network : NetworkTerms
        The same window as the network saw it, to compare with the noise model.
    """

    sure: Array
    propagated: Array
    variance: Array
    output_variance: Array
    faults: Array
    valid: Array
    network: NetworkTerms


def measure_stein_terms(
    model: Restorer,
    y: Tensor,
    noise: BatchNoise,
    neighbours: Neighbours | None,
    generator: torch.Generator,
    restored: Tensor | None = None,
    probes: int = 1,
) -> SteinTerms:
    """Measure the terms of SURE at each pixel, by Monte Carlo: from how the output follows small random changes.

    Parameters
    ----------
    model : Restorer
        The denoiser, without averaging over flips.
    y : Tensor
        The noisy planes, as (plane, component, row, column).
    noise : BatchNoise
        Their noise.
    neighbours : Neighbours or None
        The neighbouring planes that the denoiser sees too. If there are any, one more pass measures the output's
        variance, with their noise included.
    generator : torch.Generator
        The source of the probes.
    restored : Tensor, optional
        The result to judge, if it is an average over flips. Averaging changes the propagated noise too little to
        matter, so that term is still measured on `model`. By default, the model's own output is judged.
    probes : int
        How many random changes are averaged. Each costs a pass of the network.

    Returns
    -------
    SteinTerms
        The terms at each pixel.
    """
    single_pass = model(y, noise, neighbours)
    if restored is None:
        restored = single_pass
    propagated = torch.zeros_like(y)
    variance_of_output = torch.zeros_like(y)
    for _ in range(probes):
        # The noise family draws the step, and gives the weights that turn the response into each term; see `Probe`.
        probe = noise.probe(y, restored, generator)
        change = model(y + probe.step, noise, neighbours) - single_pass
        propagated = propagated + probe.weight * change / probes
        variance_of_output = variance_of_output + probe.variance_weight * (change - probe.drift) ** 2 / probes
    if neighbours is not None:
        variance_of_output = output_variance(model, y, noise, neighbours, single_pass, generator)
    variance = noise.unbiased_variance(y, restored)
    sure = (y - restored).square() - variance + 2 * propagated
    return SteinTerms(sure, propagated, variance, variance_of_output, single_pass)


def output_variance(
    model: Restorer, y: Tensor, noise: BatchNoise, neighbours: Neighbours, output: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the variance that the noise of a plane and of its neighbours together leaves in the model's `output`."""
    step_size = PROBE_STEP * noise.std(output)
    perturbed_y = y + step_size * noise.draw(y, generator)
    perturbed_output: Tensor = model(perturbed_y, noise, neighbours.add_noise(step_size, noise, generator))
    return ((perturbed_output - output) / step_size).square() * noise.variance(output)


def adjust_for_bias_correction(terms: Sequence[Tensor], y: Tensor, restored: Tensor, noise: BatchNoise) -> list[Tensor]:
    """Return SURE, the propagated noise and the variance as they are after any correction of the noise's bias.

    `terms` are those three for the network's output, `restored`. Removing the bias of Rician noise is a nonlinear
    function that magnifies the error, and its slope is unbounded near the noise floor. So the magnification is
    measured by moving `restored` up and down by its local error, and not by a derivative.
    """
    sure, propagated, variance = terms
    if not noise.has_bias_correction:
        return [sure, propagated, variance]
    height, width = y.shape[-2:]
    # The local squared error is the propagated noise, averaged over squares of GRID pixels to steady it.
    local_mean = functional.interpolate(functional.avg_pool2d(pad_to_grid(propagated), GRID), scale_factor=GRID)
    squared_error = local_mean[..., :height, :width].maximum(MIN_NETWORK_ERROR**2 * variance)
    error = squared_error.sqrt()

    corrected = noise.correct_bias(y, restored)
    below = (noise.correct_bias(y, restored - error) - corrected).square()
    above = (noise.correct_bias(y, restored + error) - corrected).square()
    increase = (below + above) / 2 - squared_error
    return [sure + increase, propagated + increase, variance]


def measure_terms(predictor: Predictor, windows: Sequence[ReadWindow], probes: int = 1) -> list[SureTerms]:
    """Measure the terms of SURE at each pixel of some windows, which go through the network together.

    Parameters
    ----------
    predictor : Predictor
        The model, set up for the windows' channel.
    windows : sequence of ReadWindow
        Their boxes must have one shape. Unless all have their result, it is computed here.
    probes : int
        How many random probes are averaged.

    Returns
    -------
    list of SureTerms
        One for each window.
    """
    analysis = predictor.analysis
    results = [
        np.where(each.planes.invalid[:, None], np.nan, each.result) for each in windows if each.result is not None
    ]
    with torch.inference_mode():
        inputs = StageInputs.join([predictor.read(window.indices, window.box) for window in windows])
        y, noise, neighbours, _ = inputs
        if len(results) < len(windows):
            restored = predictor.stages(*inputs)
        else:
            restored = to_device(analysis.to_standard(np.concatenate(results)), y.device)
        # SURE judges an estimate of the data's mean, so any bias that was removed from the result is put back.
        restored = noise.expected_value(restored.where(restored.isfinite(), y))

        generator = torch.Generator(y.device).manual_seed(_seed_for_window(windows[0]))
        terms = measure_stein_terms(
            predictor.stages.for_probing().mean, y, noise, neighbours, generator, restored, probes
        )
        sure, propagated, variance = adjust_for_bias_correction(
            (terms.sure, terms.propagated, terms.variance), y, terms.single_pass, noise
        )
        arrays = _copy_to_host(
            y,
            sure=sure,
            propagated=propagated,
            variance=variance,
            output_variance=terms.output_variance,
            restored=restored,
            residual=y - restored,
            network_propagated=terms.propagated,
        )

    by_window = []
    start = 0
    for window in windows:
        own_planes = slice(start, start + len(window.indices))
        by_window.append(_to_sure_terms(analysis, window, {name: each[own_planes] for name, each in arrays.items()}))
        start = own_planes.stop
    return by_window


def _to_sure_terms(analysis: ChannelAnalysis, window: ReadWindow, arrays: dict[str, Array]) -> SureTerms:
    """Return the terms of a window of the final result, given the named `arrays` that were measured on the network."""
    box = window.box
    planes = window.planes
    stretch = _mean_squared_gain(analysis, box, planes.values.shape[1:])
    # What the corrections took from the recorded pixels, apart from those corrections that are undone in the result.
    with np.errstate(invalid="ignore"):
        faults = planes.recorded - undo_corrections(planes.values.copy(), box, analysis.channel.corrections)
    return SureTerms(
        sure=arrays["sure"] * stretch,
        propagated=arrays["propagated"] * stretch,
        variance=arrays["variance"] * stretch,
        output_variance=arrays["output_variance"] * stretch,
        faults=np.where(planes.invalid[:, None], 0, faults / analysis.units) ** 2,
        valid=~(planes.invalid | planes.replaced),
        network=NetworkTerms(arrays["restored"], arrays["residual"], arrays["network_propagated"], arrays["variance"]),
    )


def _seed_for_window(window: ReadWindow) -> int:
    """Return a seed that depends only on where a window begins, so that its probes are the same in every run."""
    rows, columns = window.box
    return hash((*window.indices[0], rows.start, columns.start)) % 2**31  # a hash may be negative


def _copy_to_host(like: Tensor, **tensors: Tensor) -> dict[str, Array]:
    """Return tensors as float64 arrays with the shape of `like`. One copy serves all, so the device waits only once."""
    stacked = torch.stack([tensor.expand_as(like) for tensor in tensors.values()])
    return dict(zip(tensors, stacked.cpu().double().numpy(), strict=True))


def _mean_squared_gain(analysis: ChannelAnalysis, box: Box, shape: tuple[int, ...]) -> Array:
    """Return the factor on each component's squared error from the corrections that are undone in the result.

    An example is the gains of a colour mosaic, which are divided out for the network and multiplied back afterwards.
    `shape` is (component, row, column).
    """
    corrections = analysis.channel.corrections
    gains = undo_corrections(np.ones(shape), box, corrections) - undo_corrections(np.zeros(shape), box, corrections)
    return np.mean(gains**2, axis=(1, 2), keepdims=True)
