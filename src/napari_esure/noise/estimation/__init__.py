"""Measuring the noise of an image, from windows (parts of it that were read). `fitting.py` is the place to start."""
