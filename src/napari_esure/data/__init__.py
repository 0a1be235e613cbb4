"""How images are represented, and how pieces are read from them.

A `Stack` (`stack.py`) is an array of any size with named axes. A `Channel` (`channel.py`) views the planes of a stack
that share a noise model, and reads a rectangular box of them at a time. The other modules serve those two: geometry,
lazy arrays, invalid pixels, motion, sampling, and metadata of the microscope. Nothing here knows a file format or
a network.
"""
