"""The faults of a detector, which are found in the data and taken out as planes are read, before denoising.

Each kind of fault has a `Correction`, which takes it out, and a function that searches an `Observation` (a sample of
the image, with its noise model) for the fault and weighs the evidence. Begin with `evidence`, which has the rule that
they all follow. `analysis.detector` runs the searches.
"""
