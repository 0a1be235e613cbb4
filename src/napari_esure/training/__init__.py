"""Training a denoiser on the user's own noisy stacks.

Begin with `fit.py`. It chooses a loss (`method.py`) and a schedule (`schedule.py`), and reads a sample of the data
(`patches.py`). Then `trainer.py` fits the network to patches of that sample, and `validation.py` judges its progress.
"""
