"""Measure the spatial correlation of the noise of joined channels.

One channel alone cannot always tell correlated noise from a fine texture. The remainder can, since the texture is in
the eigenimages.
"""

import math

import numpy as np

from napari_esure.analysis.joint.basis import Basis
from napari_esure.analysis.joint.eigenimages import Eigenimages
from napari_esure.data.boxes import box_shape
from napari_esure.data.joined import JoinedChannels
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.validity import find_invalid
from napari_esure.noise.autocorrelation import Lags
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian

WINDOW_SIDE = 256  # pixels
WANTED_PIXELS = 2**17  # with so many, a correlation is known to about 0.003


def measure_correlation(joined: JoinedChannels, basis: Basis, number: int) -> Lags:
    """Return the autocorrelation of the noise within a plane, from the remainder of the channel of this number."""
    eigenimages = Eigenimages(joined, basis).stack
    numbers = slice(number, number + 1)
    windows = []
    pixels = 0
    for (index,), box in shuffle_parts(joined[number], WINDOW_SIDE):
        projected = eigenimages.read((slice(None), *index, *box))
        remainder = basis.whiten(joined.read(numbers, index, box), numbers) - basis.mix(projected, numbers)
        windows.append(np.where(find_invalid(projected.real), np.nan, remainder[0].real))
        pixels += math.prod(box_shape(box))
        if pixels >= WANTED_PIXELS:
            break
    # The remainder holds no specimen, as the difference of two exposures holds none.
    return estimate_model(windows, [Gaussian], differences=windows).autocorrelation
