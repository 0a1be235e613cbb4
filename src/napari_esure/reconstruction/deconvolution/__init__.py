"""Deconvolution of microscopy stacks. `job.py` runs it, `psfs.py` gets the PSFs, and `convolution.py` is the blur."""
