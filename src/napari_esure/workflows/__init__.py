"""The commands' work with files: read the inputs, run the job, and write the results, for one file or a batch.

Start at `runs.py` for denoising, and at `reconstructing.py` for deconvolution and k-space.
"""
