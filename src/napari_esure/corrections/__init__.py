"""Faults of a detector that are found in the data, and taken out before the noise is."""
