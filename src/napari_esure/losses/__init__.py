"""The self-supervised losses that training minimises. They estimate a denoiser's error without a clean image.

Begin with `stein.py`, which has the formula that most of them share, and `additive.py`, which applies it.
`thinning.py` is for photon counts and `gamma.py` for speckle. `training/method.py` chooses among them.
"""
