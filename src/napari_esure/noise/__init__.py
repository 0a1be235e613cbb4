"""The kinds of noise that can be removed, and the look-up of one by its name.

A kind of noise, such as Gaussian or Rician, is called a family. Each is a subclass of `NoiseModel` in a module of its
own, and `settings.Family` lists their names. The subpackage `estimation` measures the noise of an image.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, get_args

from napari_esure.settings import Family

if TYPE_CHECKING:
    from napari_esure.noise.model import NoiseModel


# The module of each family whose name in the settings is not its module's.
MODULE_BY_FAMILY = {"photon": "poisson_gaussian"}


def get_family(name: str) -> type[NoiseModel]:
    """Return the family that users know by this name. Its class has its module's name, in CamelCase."""
    module = MODULE_BY_FAMILY.get(name, name)
    class_name = module.title().replace("_", "")
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)


def list_families() -> list[type[NoiseModel]]:
    """Return every family, in the order of `settings.Family`."""
    return [get_family(name) for name in get_args(Family)]
