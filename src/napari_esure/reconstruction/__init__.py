"""Inverse problems: deconvolution, images from undersampled k-space, and any linear operator of the user's own.

`choice.py` picks a job for a stack. The job turns the stack into problems y = Ax + noise (`problem.py`), and
`solver.py` solves them.
"""
