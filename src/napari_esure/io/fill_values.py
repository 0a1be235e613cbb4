"""The attributes by which xarray, netCDF, HDF5 and Zarr arrays mark their missing pixels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack

# The first two are those of the CF conventions, section 2.5.1. The others are rioxarray's and odc-geo's.
ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")


def with_fill_values(stack: Stack, attributes: Mapping[str, Any]) -> Stack:
    """Return the stack with the pixels that its attributes mark as missing. Several marks all become the first."""
    marks = _marks(attributes, stack.dtype)
    if not marks:
        return stack
    marked = replace(stack, extras={**stack.extras, "nodata": marks[0]})
    if len(marks) == 1:
        return marked

    def read(key: Key) -> Array:
        block = stack.read(key)
        return np.where(np.isin(block, marks), marks[0], block).astype(block.dtype)

    return replace(marked, data=LazyArray(stack.shape, stack.dtype, read), derived_from=stack.inputs)


def _marks(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> list[float]:
    """Return the distinct marks, rounded as the pixels are. NaN needs no mark."""
    marks: list[float] = []
    for name in ATTRIBUTES:
        values = np.ravel(attributes.get(name, []))
        if values.dtype.kind not in "iuf":
            continue
        if dtype.kind == "f":
            values = values.astype(dtype)
        marks += values[np.isfinite(values)].astype(float).tolist()
    return list(dict.fromkeys(marks))
