"""The families of noise. Each is a `NoiseModel` in the module of its name, which `settings.Family` lists."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, get_args

from napari_esure.settings import Family

if TYPE_CHECKING:
    from napari_esure.noise.model import NoiseModel


def family(name: str) -> type[NoiseModel]:
    return getattr(importlib.import_module(f"{__name__}.{name}"), name.capitalize())


def families() -> list[type[NoiseModel]]:
    return [family(name) for name in get_args(Family)]
