"""Training a denoiser on the user's own noisy stacks.

Begin with `fit.py`. It chooses a loss (`method.py`) and a schedule (`schedule.py`), reads a sample of the data
(`sample.py`), and has `trainer.py` fit the network to patches of that (`patches.py`), under `validation.py`.
"""
