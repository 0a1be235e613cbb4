"""Small DICOM files, named after their patient."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

VOLUME = np.random.default_rng(0).integers(1, 30000, (5, 9, 14)).astype("u2")
ORIENTATION = [0, 1, 0, 0, 0, -1]  # sagittal, with its normal towards -x
EXAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def dataset(**attributes):
    data = pydicom.Dataset()
    data.update(attributes)
    return data


def write(path, frames, syntax=None, series=1, private=None, **attributes):
    data = dataset(SOPClassUID=uid.MRImageStorage, SeriesInstanceUID=f"1.2.{series}", SeriesNumber=series)
    data.PatientName, data.PatientID = "Doe^Jane", "Doe123"
    data.set_pixel_data(frames, "RGB" if frames.shape[-1] == 3 else "MONOCHROME2", 8 * frames.itemsize)
    if syntax:
        data.compress(syntax)
    data.update(attributes)
    for (group, creator, element, kind), value in (private or {}).items():
        data.private_block(group, creator, create=True).add_new(element, kind, value)
    path.parent.mkdir(exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def placed(z, tilt=0):
    position = [10 - 2.5 * z, 20 + tilt * z, 30]
    return {"ImagePositionPatient": position, "ImageOrientationPatient": ORIENTATION, "PixelSpacing": [0.5, 0.25]}


def write_slices(folder, volume=VOLUME, places=range(5), tilt=0, start=0, **attributes):
    """Neither names nor numbers are in the order of the slices."""
    for n, (z, plane) in enumerate(zip(places, volume, strict=True)):
        write(folder / f"Doe.{start + 2 * n % 5}", plane, InstanceNumber=start + 5 - n, **placed(z, tilt), **attributes)
    return folder
