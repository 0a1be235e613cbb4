"""Finding which image layer is the result of which, from their names, as in "cells" and "cells denoised"."""

import re
from collections.abc import Sequence
from typing import Any

from napari.layers import Image

# How a result's name ends. napari adds a number in brackets to a name that is taken.
RESULT_ENDING = r"[ _.-]+(denoised|despeckled|restored)( \[\d+\])?"


def list_pairs(layers: Sequence[Any]) -> list[tuple[Any, Any]]:
    """List each raw layer with a result of it, in the order of the results. So the newest comes last."""
    images = [layer for layer in layers if isinstance(layer, Image)]
    return [
        (raw, result)
        for result in images
        for raw in images
        if re.fullmatch(re.escape(raw.name) + RESULT_ENDING, result.name, re.IGNORECASE)
    ]
