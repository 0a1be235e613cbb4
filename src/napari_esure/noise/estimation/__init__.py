"""Measuring noise in windows of an image."""
