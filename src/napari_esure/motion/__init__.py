"""Measuring the rigid motion of a stack, and deciding whether it is the specimen that moves."""
