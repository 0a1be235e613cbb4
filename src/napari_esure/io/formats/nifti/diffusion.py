"""Tell a diffusion series from a time series, which a NIfTI header cannot do.

dcm2niix, FSL and BIDS keep the diffusion weightings beside the image, in a text file with the suffix .bval. It has one
b-value for each volume, with white space between them.
"""

import re
from pathlib import Path


def has_diffusion_weightings(path: Path, volume_count: int) -> bool:
    """Tell whether the .bval beside a NIfTI file has a b-value for each of its volumes, and not only zeros."""
    stem = re.sub(r"\.nii(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    try:
        words = path.with_name(f"{stem}.bval").read_text(encoding="utf-8-sig").split()
        b_values = [float(word) for word in words]
    except (OSError, ValueError):  # the image can be read without it
        return False
    return len(b_values) == volume_count and any(b_value > 0 for b_value in b_values)
