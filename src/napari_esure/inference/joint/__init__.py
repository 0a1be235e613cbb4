"""Restoring channels that are denoised together. `analysis/joint/` explains the words.

The eigenimages are restored like any channels. `recombination.py` mixes them into the channels again, with whatever
`remainder.py` finds that they leave out.
"""
