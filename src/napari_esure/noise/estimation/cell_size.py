"""The size of a cell: the square of pixels for which the trained noise estimator gives one variance.

It stands apart from the estimator's `network.py`, so that code can lay cells out without importing torch.
"""

CELL_SIDE = 8  # pixels; the three convolutions of stride 2 in the estimator fix it
