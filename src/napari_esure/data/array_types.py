"""The types of arrays, whether they are in memory, on disk or computed on demand.

The protocols ask for no more than slicing, so NumPy, Dask, Zarr and HDF5 arrays all satisfy them.
"""

from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Key: TypeAlias = tuple[int | slice, ...]  # an index or a slice for each axis


class Sliceable(Protocol):
    """An array that can be read a part at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any: ...


class Writable(Protocol):
    """An array that can be written a part at a time."""

    def __setitem__(self, key: Any, block: Any, /) -> None: ...
