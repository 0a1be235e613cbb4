"""Judging a result without a clean image: its error, its residual, and the verdict in words."""
