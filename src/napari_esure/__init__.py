"""Denoise microscopy and RF images without clean ground truth.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so the package loads quickly.
"""

from importlib.metadata import version

import lazy_loader

__version__ = version("napari-esure")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
