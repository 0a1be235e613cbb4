"""Arrays to work in that may be larger than the memory."""

import tempfile
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array


def make_scratch_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return zeros that are mapped to a temporary file. The file goes when the array does."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
