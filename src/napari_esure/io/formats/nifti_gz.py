"""Write a result as a compressed NIfTI file (.nii.gz).

gzip can only be written from start to end, but a result's blocks of pixels come in any order. So an uncompressed file
is filled first, and is compressed afterwards.

`like` is the stack whose shape, axes and calibration the file is to have. `record` is text that says how the result was
made.
"""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Writable
from napari_esure.data.stack import Stack
from napari_esure.io.formats import nifti

COMPRESSION_LEVEL = 1  # gzip's fastest, and nibabel's default; floats shrink little more at higher levels

explain_unsupported = nifti.explain_unsupported


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    """Yield an array like this stack to be filled, as `nifti.create` does, and compress its file on exit."""
    with nifti.create(path, like, dtype, record) as target:
        yield target
    with tempfile.TemporaryFile(dir=path.parent) as compressed:  # it has no name, so a killed run leaves none behind
        # With no name and no time in its header, the same result gives the same bytes.
        with path.open("rb") as plain, gzip.GzipFile("", "wb", COMPRESSION_LEVEL, compressed, mtime=0) as compressor:
            shutil.copyfileobj(plain, compressor)
        compressed.seek(0)
        with path.open("wb") as file:
            shutil.copyfileobj(compressed, file)
