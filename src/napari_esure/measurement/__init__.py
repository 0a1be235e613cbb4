"""Measuring regions on the raw image, with standard errors, and comparing them with the result.

Denoising makes objects easy to find, but dims those that are near the noise. The raw mean of a region has no such bias,
and the noise model says how precise it is.

`regions.py` says which pixels belong to which region, as `labels.py` reads it from a label image and `masks.py` from
drawn shapes. `pairing.py` checks that the result is of the raw image, and `following.py` moves the regions with the
specimen. `meter.py` sums the pixels of a plane (`sums.py`), with the variance that `variance.py` works out.
`traversal.py` goes through the whole stack, and `table.py` turns the sums into rows. `measuring.py` runs all that.
"""
