"""Reading the attributes by which xarray, netCDF, HDF5 and Zarr arrays mark their missing pixels.

Such an attribute gives a fill value, which a pixel has if it holds no measurement. A stack keeps one such value, as
``extras["nodata"]``, and pixels that equal it are left out of denoising.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack

# The attributes that hold fill values, in the order of precedence.
FILL_ATTRIBUTES = (
    "_FillValue",  # CF conventions, section 2.5.1
    "missing_value",  # CF conventions, section 2.5.1
    "nodata",  # geospatial arrays, as from rioxarray and odc-geo
    "nodatavals",  # geospatial arrays too, with a value for each band
)


def with_fill_values(stack: Stack, attributes: Mapping[str, Any]) -> Stack:
    """Return the stack with the no-data value that its array's attributes give.

    If they give several fill values, a pixel that has any of them is read as the first.
    """
    fill_values = _list_fill_values(attributes, stack.dtype)
    if not fill_values:
        return stack
    nodata = fill_values[0]
    marked = replace(stack, extras={**stack.extras, "nodata": nodata})
    if len(fill_values) == 1:
        return marked

    def read(key: Key) -> Array:
        block = stack.read(key)
        return np.where(np.isin(block, fill_values), nodata, block).astype(block.dtype)

    return replace(marked, data=LazyArray(stack.shape, stack.dtype, read), derived_from=stack.inputs)


def _list_fill_values(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> list[float]:
    """Return the distinct fill values, rounded to the pixels' type.

    NaN and infinity are left out, since such pixels count as missing anyway.
    """
    fill_values: list[float] = []
    for name in FILL_ATTRIBUTES:
        values = np.ravel(attributes.get(name, []))
        if values.dtype.kind not in "iuf":  # neither integers nor floats
            continue
        if dtype.kind == "f":
            values = values.astype(dtype)
        fill_values += values[np.isfinite(values)].astype(float).tolist()
    return list(dict.fromkeys(fill_values))
