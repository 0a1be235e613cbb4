"""Stacks with named axes, and the pieces that are read from them."""
