"""The analysis of many channels that show only a few things, and so are denoised together.

Each channel is divided by its noise, or *whitened*. The principal components that then stand above the noise are the
*basis*. Each has a *spectrum*, which is its weight in each channel, and an *eigenimage*, which is its weight at each
pixel. The eigenimages are denoised like any channels. What they leave of the data is the *remainder*. It is nearly all
noise, and `inference/joint/` keeps whatever else it holds.

`pipeline.py` decides whether to join, along the axis that `axis.py` finds. `fitting.py` fits the `basis.py` to a
`sample.py`, and `eigenimages.py` computes those.
"""
