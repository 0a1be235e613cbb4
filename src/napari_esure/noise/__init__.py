"""The families of noise. Each is a `NoiseModel` in the module of its name, which `settings.Family` lists."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, get_args

from napari_esure.settings import Family

if TYPE_CHECKING:
    from napari_esure.noise.model import NoiseModel


# Users ask for Poisson-Gaussian noise by a shorter word.
MODULES = {"photon": "poisson_gaussian"}


def family(name: str) -> type[NoiseModel]:
    """Return the family that users know by this name. Its class is named as its module is."""
    module = MODULES.get(name, name)
    class_name = module.title().replace("_", "")
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)


def families() -> list[type[NoiseModel]]:
    """Return every family, in the order of `settings.Family`."""
    return [family(name) for name in get_args(Family)]
