"""Estimates of a denoiser's error that need no clean image."""
