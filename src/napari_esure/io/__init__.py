"""Reading image files as stacks, and writing stacks to files.

A stack (`data/stack.py`) is an array with named axes and calibration, whose pixels may stay on disk. `reading.py`
opens a file or folder as one, and `writing.py` saves one. Both look the format up in `registry.py`, and leave the
details to that format's module in `formats/`. Every write goes through `guard.py`, which keeps inputs from being
replaced.
"""
