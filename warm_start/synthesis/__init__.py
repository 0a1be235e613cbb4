"""Noisy and clean batches (patch, component, y, x), made on the device from the banks of scenes.

Nothing here branches on a random value or reads one back, so a CUDA graph can hold it. Every alternative is computed
for every patch, and `torch.where` chooses between them.
"""
