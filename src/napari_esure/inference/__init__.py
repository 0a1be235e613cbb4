"""Applying a trained model to a stack of any size, block by block. Begin with `pipeline.py`."""
