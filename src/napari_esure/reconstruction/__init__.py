"""Inverse problems: blur, undersampled k-space, or any linear operator."""
