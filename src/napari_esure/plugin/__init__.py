"""The napari plugin: the only part that imports napari and Qt. torch loads in the worker thread."""
