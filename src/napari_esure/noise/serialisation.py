"""Writing a noise model to the header of a trained model's file, and reading it back.

An entry is a dictionary. Its key "model" names the family (the kind of noise), and the other keys are that family's
`saved_keys`, which stay the same when a field is renamed.
"""

from dataclasses import fields
from typing import Any

import numpy as np

from napari_esure.noise import list_families
from napari_esure.noise.model import NoiseModel

TABLE_FIELDS = ("autocorrelation", "points")  # these fields are nested tuples; every other is a number or a flag


def encode_noise_model(model: NoiseModel) -> dict[str, Any]:
    """Return a noise model's entry in a model file."""
    return {"model": model.model} | {key: getattr(model, name) for key, name in model.saved_keys.items()}


def decode_noise_model(saved: dict[str, Any]) -> NoiseModel:
    """Read an entry of a model file. A damaged one raises ValueError, LookupError or TypeError."""
    family_by_name = {each.model: each for each in list_families()}
    family = family_by_name[saved["model"]]
    values = {name: saved[key] for key, name in family.saved_keys.items()}
    tables = {name: tuple(map(tuple, values[name])) for name in TABLE_FIELDS}
    numbers = {name: float(value) for name, value in values.items() if name not in TABLE_FIELDS}
    flags = {each.name: bool(numbers[each.name]) for each in fields(family) if isinstance(each.default, bool)}
    arguments: dict[str, Any] = {**numbers, **flags, **tables}
    model = family(**arguments)
    if not _is_valid(model, numbers):
        raise ValueError("its noise model is not valid")
    return model


def _is_valid(model: NoiseModel, numbers: dict[str, float]) -> bool:
    """Return whether some noise could have this model, whose scalar fields were saved as `numbers`."""
    lags = np.array(model.autocorrelation, float)
    points = np.reshape(model.points, (-1, 2))
    has_middle = lags.shape == (len(lags), len(lags)) and len(lags) % 2 == 1
    if not has_middle or lags.flat[lags.size // 2] <= 0:
        return False
    if any(value < 0 for name, value in numbers.items() if name != "level"):
        return False
    if any(numbers[name] == 0 for name in model.positive_fields):
        return False
    return bool(np.isfinite([*numbers.values(), *lags.flat, *points.flat]).all())
