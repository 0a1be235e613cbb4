"""Noise models, and how they are measured from the data."""
