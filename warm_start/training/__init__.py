"""The losses, the optimiser, and the loops that train on a GPU or on the processor."""
