"""The denoising networks, the files in which they are saved, and the devices and threads on which they run.

Begin with `model.py`, which assembles the other parts into one denoiser.
"""
