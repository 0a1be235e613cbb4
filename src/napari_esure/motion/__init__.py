"""Measuring the rigid motion of a stack, and deciding whether it is the specimen that moves.

Begin with `tracking`, which follows a whole stack. It measures shifts with `registration`, and asks `evidence` whether
they are the specimen's. That in turn uses `layers` and `layer_fit` to tell what moves from what stays in place.
"""
