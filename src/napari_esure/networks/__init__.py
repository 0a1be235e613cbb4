"""The architectures, their stabilising wrapper, their optimiser, devices and model files."""
