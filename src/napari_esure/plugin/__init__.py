"""The napari plugin: its four widgets, its reader and writer, and its sample images.

This is the only package that imports napari and Qt. It asks the user and shows results, and leaves all computing to
the packages below it. torch is slow to import, so it is imported only inside functions that run in the worker thread.

The widgets are in the modules named `*_widget`. All derive from `dock.Dock`, which explains how a click leads to
background work, and the work to new layers.
"""
