"""Denoising as a plain function, for napari-assistant and other plugins that chain such steps.

napari makes a widget from the function's signature. `strength` is the weight of the restored image in the result, and
the rest is the original.
"""

from typing import Annotated

import numpy as np
from napari.types import ImageData

import napari_esure as ne

# A number from 0 to 1. The dictionary sets the range and the step of the control that magicgui makes for it.
Fraction = Annotated[float, {"min": 0, "max": 1, "step": 0.05}]


def esure_denoise(image: ImageData, strength: Fraction = 1.0) -> ImageData:
    """Train on the image and restore it. Its axes are guessed from its shape, and the window waits until it is done."""
    return ImageData(np.asarray(ne.denoise(image, strength=strength)))
