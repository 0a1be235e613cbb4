"""Map the local error of a denoised result, from the noise that passes through the denoiser.

Stein's unbiased risk estimate is far too noisy to map. One of its terms is steady enough: the propagated noise, which
is the part of the input's noise that reaches the result. That is close to the error of a good denoiser (see
`error.py`), but does not show detail that was smoothed away.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import align_box, box_shape, clip_box, pad_box, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import GRID
from napari_esure.quality.sure import ReadWindow, measure_terms

# The values are empirical.
MAP_PROBES = 6  # random changes of the input that are averaged; more give a smoother map, and each costs a pass
MAP_SMOOTHING = 3  # pixels, the σ of the Gaussian that smooths the map; more is steadier, but shows less detail
MAP_HALO = 32  # pixels that are read around a box, so that the network and the smoothing see past its edges

MIN_SMOOTHING_WEIGHT = 1e-9  # only prevents a division by zero


def local_error(predictor: Predictor, indices: Sequence[Index], box: Box) -> Array:
    """Return the RMS of the noise that reaches the result, around each pixel of a box in some planes.

    The array is (plane, component, y, x), in the data's units. It is 0 at invalid pixels, which hold no measurement,
    and all NaN for a channel whose error cannot be estimated.
    """
    analysis = predictor.analysis
    channel = analysis.channel
    if not analysis.can_estimate_error:
        return np.full((len(indices), channel.encoding.components, *box_shape(box)), np.nan)
    # The network needs a box whose edges lie on multiples of GRID pixels.
    padded_box = clip_box(align_box(pad_box(box, (MAP_HALO, MAP_HALO)), GRID), channel.plane_shape)
    planes = channel.inspect_planes(indices, padded_box)
    (terms,) = measure_terms(predictor, [ReadWindow(indices, padded_box, planes)], MAP_PROBES)

    # A strength under 1 mixes the input back in; `combine_risks` in `error.py` gives the formula. The restored
    # image's own squared error is taken to be `error_ratio` times the propagated noise.
    strength = predictor.output_stage.strength
    input_weight = 1 - strength
    propagated_weight = strength**2 * analysis.noise[0].error_ratio + 2 * strength * input_weight
    squared_errors = propagated_weight * terms.propagated + input_weight**2 * terms.variance

    valid = terms.valid[:, None]
    squared_errors = squared_errors * valid + input_weight**2 * terms.faults
    # Dividing by the smoothed mask makes this a mean over the valid pixels alone.
    smooth = ndimage.gaussian_filter(squared_errors, MAP_SMOOTHING, axes=(2, 3))
    smooth /= ndimage.gaussian_filter(valid.astype(float), MAP_SMOOTHING, axes=(2, 3)) + MIN_SMOOTHING_WEIGHT
    # The probes are random, so the mean can be negative by chance. `units` converts from σ to the data's units.
    errors = np.sqrt(smooth.clip(0)) * analysis.units * ~planes.invalid[:, None]
    return np.asarray(errors)[..., *relative_box(box, padded_box)]
