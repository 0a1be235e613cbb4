"""Writing .nii.gz. Blocks come in any order, so the file is filled first and compressed afterwards."""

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

LEVEL = 1  # nibabel's; floats shrink little more at higher ones

explain_unsupported = nifti.explain_unsupported


@contextmanager
def create(path: Path, like: Stack, dtype: np.dtype[Any], record: str) -> Iterator[Writable]:
    with nifti.create(path, like, dtype, record) as target:
        yield target
    with tempfile.TemporaryFile(dir=path.parent) as packed:  # it has no name, so a killed run leaves none behind
        with path.open("rb") as plain, gzip.GzipFile("", "wb", LEVEL, packed, mtime=0) as packing:
            shutil.copyfileobj(plain, packing)
        packed.seek(0)
        with path.open("wb") as file:
            shutil.copyfileobj(packed, file)
