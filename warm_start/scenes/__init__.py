"""Clean scenes, generated with NumPy. Lengths are in pixels, times in frames, and bright parts have values near 1."""
