"""Measure how much of a faint spot or transient is left after denoising, on the user's own data.

A denoiser that minimises the squared error dims whatever is near the noise. To find where that begins, targets of known
amplitude are added to a sample of the data, which is then restored again. Astronomers know this as the artificial-star
test (Stetson and Harris, 1988, Astronomical Journal 96, 909). Start at `measure.py`.
"""
